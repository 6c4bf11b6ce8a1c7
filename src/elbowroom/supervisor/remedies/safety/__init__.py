"""What the job has done with its files, and the reasons that follow from it not to touch one."""
