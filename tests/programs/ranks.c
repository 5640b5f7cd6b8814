/* Rank N holds N + 1 MiB, but rank 5 holds 64, and calls `step` 10 (N + 1) times. The rank in the argument crashes. */
#include "common.h"
#include <mpi.h>

__attribute__((noipa)) void step(void) {}
__attribute__((noipa)) void exchange_halo(int *halo) { *(volatile int *)halo = 1; kept = 0; }
__attribute__((noipa)) void make_grid(int rank) { kept = malloc((rank == 5 ? 64 : rank + 1) << 20); free(kept); }

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    make_grid(rank);
    for (int i = 0; i < 10 * (rank + 1); i++) step();
#ifndef MPICH
    /* MPICH 4.0 often hangs in MPI_Finalize once it has sent a message over TCP: one rank waits for a peer that no longer listens. */
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    if (argc > 1 && rank == atoi(argv[1])) exchange_halo(NULL);
    return MPI_Finalize();
}
