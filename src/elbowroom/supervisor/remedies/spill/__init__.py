"""`--spill`: moves files to another filesystem, and looks after them there."""
