/* Keeps the job's other threads from giving the card work while memory is being moved.
 *
 * Every CUDA operation of torch's begins by asking for the current device, so that call is the gate. */
#ifndef ELBOWROOM_GPU_GATE_H
#define ELBOWROOM_GPU_GATE_H

#include <stdbool.h>

void pass_gate(void);
/* True once each thread that has passed is at the gate or asleep. If they do not come to rest, it opens again. */
bool close_gate(void);
void open_gate(void);

#endif
