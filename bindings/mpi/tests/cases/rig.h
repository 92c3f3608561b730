/* What every case has. A case runs on each rank of a job of its own, between MPI_Init and MPI_Finalize. */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

/* This process's rank in the job, and the number of ranks. */
extern int rank, size;

void add_case(const char *file, const char *name, int ranks, int thread_level, void (*run)(void));
void check(int holds, const char *condition, const char *file, int line);
int class_of(int code);

#define CASE_AT(name, ranks, thread_level)                                                                    \
    static void name(void);                                                                                   \
    __attribute__((constructor)) static void add_##name(void) {                                               \
        add_case(__FILE_NAME__, #name, ranks, thread_level, name);                                            \
    }                                                                                                         \
    static void name(void)
#define CASE(name, ranks) CASE_AT(name, ranks, MPI_THREAD_SINGLE)
#define THREADED_CASE(name, ranks) CASE_AT(name, ranks, MPI_THREAD_MULTIPLE)

#define CHECK(...) check(!!(__VA_ARGS__), #__VA_ARGS__, __FILE_NAME__, __LINE__)
/* The object's error handler must be MPI_ERRORS_RETURN. */
#define FAILS(class, ...) check(class_of(__VA_ARGS__) == class, #__VA_ARGS__ " gives " #class, __FILE_NAME__, __LINE__)
