/* Makes a collective call in each of its forms. */

#include "rig.h"

#define EACH_FORM for (int form = 0; form < 3; form++)
/* Gives the error code. A persistent request is started twice, unless the call is IN_PLACE. */
#define CALL_TIMES(times, Name, name, ...)                                                                    \
    (form == 0   ? MPI_##Name(__VA_ARGS__)                                                                    \
     : form == 1 ? complete(MPI_I##name(__VA_ARGS__, &request), 0)                                            \
                 : complete(MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, &request), times))
#define CALL(...) CALL_TIMES(2, __VA_ARGS__)
#define IN_PLACE(...) CALL_TIMES(1, __VA_ARGS__)
#define HOLDS(array, ...) CHECK(memcmp(array, (int[]){__VA_ARGS__}, sizeof(int[]){__VA_ARGS__}) == 0)
#define CLEAR(array) memset(array, 0, sizeof array)

static MPI_Request request;

static int complete(int code, int starts) {
    if (code != MPI_SUCCESS) return code;
    if (starts == 0) return MPI_Wait(&request, MPI_STATUS_IGNORE);
    while (starts-- > 0 && code == MPI_SUCCESS) code = complete(MPI_Start(&request), 0);
    MPI_Request_free(&request);
    return code;
}

/* An int, and then a gap of as much. */
static MPI_Datatype spaced_int(void) {
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    return spaced;
}

/* Ranks 0 and 1, against the other three. */
static MPI_Comm two_against_three(void) {
    MPI_Comm local, inter;
    MPI_Comm_split(WORLD, rank >= 2, 0, &local);
    MPI_Intercomm_create(local, 0, WORLD, rank < 2 ? 2 : 0, 0, &inter);
    return inter;
}
