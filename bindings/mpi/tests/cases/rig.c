/* Runs the case that its argument names, or lists them all. */

#include "rig.h"

int rank, size;

static struct {
    const char *file, *name;
    int ranks, thread_level;
    void (*run)(void);
} cases[512];
static int case_count;

void add_case(const char *file, const char *name, int ranks, int thread_level, void (*run)(void)) {
    if (case_count == LENGTH(cases)) abort();
    cases[case_count++] = (__typeof__(*cases)){file, name, ranks, thread_level, run};
}

void check(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: at rank %d, it is false that %s\n", file, line, rank, condition);
    MPI_Abort(WORLD, 1);
}

int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

int main(int argc, char **argv) {
    int provided, is_listing = argc == 2 && strcmp(argv[1], "--list") == 0;
    for (int i = 0; argc == 2 && i < case_count; i++) {
        if (is_listing) printf("%d %s %s\n", cases[i].ranks, cases[i].file, cases[i].name);
        if (strcmp(argv[1], cases[i].name) != 0) continue;
        MPI_Init_thread(&argc, &argv, cases[i].thread_level, &provided);
        MPI_Comm_rank(WORLD, &rank);
        MPI_Comm_size(WORLD, &size);
        CHECK(provided == cases[i].thread_level && size == cases[i].ranks);
        cases[i].run();
        return MPI_Finalize();
    }
    return !is_listing;
}
