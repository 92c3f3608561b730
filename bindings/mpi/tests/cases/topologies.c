/* Grids and graphs. */

#include "rig.h"

#define INTS(...) ((int[]){__VA_ARGS__})
#define ARE(array, ...) (memcmp(array, INTS(__VA_ARGS__), sizeof INTS(__VA_ARGS__)) == 0)

static int *dims_of(int nodes, int ndims, int second) {
    static int dims[40];
    memset(dims, 0, sizeof dims);
    dims[1] = second;
    return MPI_Dims_create(nodes, ndims, dims) == MPI_SUCCESS ? dims : NULL;
}

CASE(dimensions_are_as_even_as_they_can_be, 1) {
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(ARE(dims_of(72, 2, 0), 9, 8) && ARE(dims_of(6, 3, 3), 2, 3, 1) && ARE(dims_of(1, 2, 0), 1, 1));
    CHECK(ARE(dims_of(1000000000, 3, 0), 1000, 1000, 1000) && ARE(dims_of(INT32_MAX, 3, 0), INT32_MAX, 1, 1));
    CHECK(ARE(dims_of(5040, 3, 0), 21, 16, 15) && ARE(dims_of(98784, 5, 0), 14, 14, 9, 8, 7));
    /* No int has more divisors than this. */
    for (int ndims = 1; ndims <= 40; ndims++) {
        int *dims = dims_of(2095133040, ndims, 0), product = dims[0];
        for (int i = 1; i < ndims; i++) product *= dims[i], CHECK(dims[i] <= dims[i - 1]);
        CHECK(product == 2095133040);
    }
    CHECK(!dims_of(7, 3, 3) && !dims_of(6, 2, -1) && !dims_of(0, 2, 0) && !dims_of(2, 0, 0) && dims_of(1, 0, 0));
}

CASE(a_grid_shifts_wraps_and_divides, 5) {
    MPI_Comm grid, copy, line;
    int dims[2], periods[2], coords[2], below, above, result;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_ARG, MPI_Cart_create(WORLD, 3, INTS(INT32_MAX, INT32_MAX, 1 << 30), INTS(0, 0, 0), 0, &grid));
    FAILS(MPI_ERR_DIMS, MPI_Cart_create(WORLD, 1, INTS(0), INTS(0), 0, &grid));
    FAILS(MPI_ERR_TOPOLOGY, MPI_Cartdim_get(WORLD, &result));
    CHECK(!MPI_Cart_create(WORLD, 2, INTS(2, 2), INTS(0, 7), 1, &grid) && (grid == MPI_COMM_NULL) == (rank == 4));
    if (rank == 4) return;
    CHECK(!MPI_Comm_dup(grid, &copy) && !MPI_Cart_get(copy, 2, dims, periods, coords));
    CHECK(ARE(dims, 2, 2) && ARE(periods, 0, 1) && ARE(coords, rank / 2, rank % 2));
    CHECK(!MPI_Cart_shift(grid, 0, 1, &below, &above));
    CHECK(rank < 2 ? below == MPI_PROC_NULL && above == rank + 2 : below == rank - 2 && above == MPI_PROC_NULL);
    CHECK(!MPI_Cart_shift(grid, 1, INT32_MIN + 1, &below, &above) && below == (rank ^ 1) && above == below);
    CHECK(!MPI_Cart_rank(grid, INTS(1, -3), &result) && result == 3);
    FAILS(MPI_ERR_ARG, MPI_Cart_rank(grid, INTS(2, 0), &result));
    FAILS(MPI_ERR_ARG, MPI_Cart_shift(grid, -1, 1, &below, &above));
    FAILS(MPI_ERR_ARG, MPI_Cart_coords(grid, 0, 1, coords));
    CHECK(!MPI_Cart_sub(grid, INTS(1, 0), &line) && !MPI_Cart_get(line, 2, dims, periods, coords));
    CHECK(dims[0] == 2 && periods[0] == 0 && coords[0] == rank / 2);
    CHECK(!MPI_Sendrecv(&rank, 1, MPI_INT, !coords[0], 0, &result, 1, MPI_INT, !coords[0], 0, line, MPI_STATUS_IGNORE));
    CHECK(result == (rank ^ 2));
    CHECK(!MPI_Cart_sub(grid, INTS(0, 0), &line));
#ifndef MPI_ABI
    CHECK((line == MPI_COMM_NULL) == (rank != 0));
    if (rank != 0) return;
#endif
    CHECK(!MPI_Comm_size(line, &result) && result == 1);
}

CASE(a_graph_gives_back_its_edges, 3) {
    MPI_Comm graph;
    int found[3] = {-1, -1, -1}, count;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_ARG, MPI_Graph_create(WORLD, 2, INTS(2, 1), INTS(0, 0), 0, &graph));
    FAILS(MPI_ERR_RANK, MPI_Graph_create(WORLD, 2, INTS(1, 1), INTS(2), 0, &graph));
    CHECK(!MPI_Graph_create(WORLD, 0, NULL, NULL, 0, &graph) && graph == MPI_COMM_NULL);
    CHECK(!MPI_Graph_create(WORLD, 3, INTS(0, 3, 4), INTS(2, 1, 2, 1), 0, &graph));
    CHECK(!MPI_Graph_neighbors_count(graph, 1, &count) && count == 3);
    CHECK(!MPI_Graph_neighbors(graph, 1, 2, found) && ARE(found, 2, 1, -1));
    FAILS(MPI_ERR_RANK, MPI_Graph_neighbors_count(graph, -1, &count));
}

CASE(both_ends_hear_of_an_edge_that_a_third_gives, 3) {
    MPI_Comm graph;
    int in, out, is_weighted, sources[2], inward[2], destinations[2], outward[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int *none = MPI_UNWEIGHTED, *empty = MPI_WEIGHTS_EMPTY, *weights = rank == 2 ? INTS(7, 8) : empty;
    CHECK(!MPI_Dist_graph_create(WORLD, rank == 2, INTS(0), INTS(2), INTS(1, 0), weights, MPI_INFO_NULL, 0, &graph));
    CHECK(!MPI_Dist_graph_neighbors_count(graph, &in, &out, &is_weighted));
    CHECK(is_weighted && in == (rank < 2) && out == (rank ? 0 : 2));
    CHECK(!MPI_Dist_graph_neighbors(graph, 2, sources, inward, 2, destinations, outward));
    CHECK(rank == 2 || (sources[0] == 0 && inward[0] == 8 - rank));
    CHECK(rank || (ARE(destinations, 1, 0) && ARE(outward, 7, 8)));

    CHECK(!MPI_Dist_graph_create_adjacent(WORLD, 1, &rank, none, 1, &rank, none, MPI_INFO_NULL, 0, &graph));
    CHECK(!MPI_Dist_graph_neighbors_count(graph, &in, &out, &is_weighted) && !is_weighted);
    FAILS(MPI_ERR_ARG, MPI_Dist_graph_create_adjacent(WORLD, 1, &rank, empty, 0, &in, empty, MPI_INFO_NULL, 0, &graph));
    FAILS(MPI_ERR_ARG, MPI_Dist_graph_create_adjacent(WORLD, 1, &rank, none, 1, &rank, &in, MPI_INFO_NULL, 0, &graph));
}
