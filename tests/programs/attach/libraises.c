/* A subscriber that sends its process SIGUSR1 as it starts, which is while a thread is borrowed. */
#include <signal.h>
#include <unistd.h>

int agent_subscriber_v1(void) { return kill(getpid(), SIGUSR1); }
