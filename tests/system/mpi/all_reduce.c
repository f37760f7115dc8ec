/* Sums rank + 1 over all ranks. Each rank notes its process in `pids`, and waits for the file `go` before it ends. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, own, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    FILE *pids = fopen("pids", "a");
    fprintf(pids, "%d\n", getpid());
    fclose(pids);
    while (access("go", F_OK) != 0) {
        usleep(20000);
    }
    printf("rank %d has %d\n", rank, sum);
    return MPI_Finalize();
}
