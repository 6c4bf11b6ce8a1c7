/* What the mover has a thread of the job do, while the other threads are stopped. */
#ifndef ELBOWROOM_AGENT_H
#define ELBOWROOM_AGENT_H

#include "protocol.h"

/* Carries out the mover's orders until it hangs up. Each order leaves the process whole. */
void serve_mover(struct order *order);

#endif
