#ifndef ELBOWROOM_STUBS_H
#define ELBOWROOM_STUBS_H

/* Writes the stubs' addresses into the port. Before the port is first opened. */
void describe_stubs(void);

#endif
