/* Collectives that move data. */

#include "forms.h"

CASE(rooted_collectives_take_any_types_of_one_signature, 3) {
    MPI_Datatype spaced = spaced_int(), pair;
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    EACH_FORM {
        int is_root = rank == 1, own[2] = {rank + 1, rank + 11}, all[12] = {0};
        CALL(Barrier, barrier, WORLD);
        CALL(Bcast, bcast, is_root ? own : all, is_root ? 1 : 2, is_root ? pair : spaced, 1, WORLD);
        if (!is_root) HOLDS(all, 2, 0, 12, 0);
        CALL(Gather, gather, own, 1, pair, is_root ? all : NULL, is_root ? 2 : -1, spaced, 1, WORLD);
        if (is_root) HOLDS(all, 1, 0, 11, 0, 2, 0, 12, 0, 3, 0, 13, 0);
        CLEAR(own);
        CALL(Scatter, scatter, all, 2, is_root ? spaced : MPI_DATATYPE_NULL, own, 2, MPI_INT, 1, WORLD);
        HOLDS(own, rank + 1, rank + 11);

        CALL(Gather, gather, is_root ? MPI_IN_PLACE : own, 1, MPI_INT, all, 1, MPI_INT, 1, WORLD);
        if (is_root) HOLDS(all, 1, 0, 3);
        CALL(Scatter, scatter, all + 4, 1, spaced, is_root ? MPI_IN_PLACE : own, 1, MPI_INT, 1, WORLD);
        HOLDS(own, (int[]){2, 2, 3}[rank]);
    }
}

CASE(varying_parts_may_be_empty_or_lie_before_the_address, 3) {
    MPI_Datatype spaced = spaced_int();
    int counts[] = {2, 0, 1}, starts[] = {0, 1000, -2};
    EACH_FORM {
        int own[4] = {rank + 1, rank + 11}, all[8] = {0};
        CALL(Gatherv, gatherv, own, counts[rank], MPI_INT, all + 4, counts, starts, spaced, 0, WORLD);
        if (rank == 0) HOLDS(all, 3, 0, 0, 0, 1, 0, 11, 0);
        CLEAR(all);
        CALL(Allgatherv, allgatherv, own, counts[rank], MPI_INT, all + 4, counts, starts,
             rank ? spaced : MPI_INT, WORLD);
        if (rank) HOLDS(all, 3, 0, 0, 0, 1, 0, 11, 0); else HOLDS(all, 0, 0, 3, 0, 1, 11, 0, 0);
        /* As with a message, there may be more room than is filled. */
        CLEAR(own);
        CALL(Scatterv, scatterv, all + 4, counts, starts, spaced, rank == 2 ? MPI_IN_PLACE : own, 4, MPI_INT, 2, WORLD);
        HOLDS(own, rank ? 0 : 1, rank ? 0 : 11, 0, 0);
        all[0] += rank == 2;
        CALL(Allgatherv, allgatherv, MPI_IN_PLACE, -1, MPI_DATATYPE_NULL, all + 4, counts, starts, spaced, WORLD);
        HOLDS(all, 4, 0, rank ? 0 : 3, 0, 1, rank ? 0 : 11, 0, 0);
    }
}

CASE(parts_that_overlap_are_written_in_order_of_rank, 2) {
    int own[] = {rank + 1, rank + 11}, all[3];
    MPI_Allgatherv(own, 2, MPI_INT, all, (int[]){2, 2}, (int[]){0, 1}, MPI_INT, WORLD);
    HOLDS(all, 1, 2, 12);
}

CASE(each_alltoall_transposes_with_two_buffers_or_one, 3) {
    MPI_Datatype spaced = spaced_int(), types[] = {MPI_INT, spaced, MPI_INT};
    int ones[] = {1, 1, 1}, backwards[] = {2, 1, 0}, bytes[] = {0, 4, 8}, r = rank;
    EACH_FORM {
        int sent[] = {10 * r, 10 * r + 1, 10 * r + 2}, got[6] = {0};
        CALL(Alltoall, alltoall, sent, 1, MPI_INT, got, 1, r ? MPI_INT : spaced, WORLD);
        if (r) HOLDS(got, r, 10 + r, 20 + r); else HOLDS(got, 0, 0, 10, 0, 20, 0);
        CALL(Alltoallv, alltoallv, sent, ones, backwards, MPI_INT, got, ones, backwards, spaced, WORLD);
        CHECK(got[0] == 22 - r && got[2] == 12 - r && got[4] == 2 - r);
        CALL(Alltoallw, alltoallw, sent, ones, bytes, types, got, ones, bytes, types, WORLD);
        HOLDS(got, r, 10 + r, 20 + r);
        IN_PLACE(Alltoallw, alltoallw, MPI_IN_PLACE, NULL, NULL, NULL, got, ones, bytes, types, WORLD);
        HOLDS(got, 10 * r, 10 * r + 1, 10 * r + 2);
        IN_PLACE(Alltoall, alltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, got, 1, MPI_INT, WORLD);
        HOLDS(got, r, 10 + r, 20 + r);
        CALL(Allgather, allgather, got + r, 1, MPI_INT, got, 1, MPI_INT, WORLD);
        HOLDS(got, 0, 11, 22);
    }
    MPI_Count large[] = {1, 1, 1};
    MPI_Aint starts[] = {0, 1, 2};
    int values[] = {r, r, r};
    MPI_Alltoallv_c(MPI_IN_PLACE, NULL, NULL, MPI_INT, values, large, starts, MPI_INT, WORLD);
    HOLDS(values, 0, 1, 2);
}

CASE(nothing_may_be_of_any_type, 3) {
    MPI_Datatype any = (MPI_Datatype[]){MPI_INT, MPI_DATATYPE_NULL, MPI_DOUBLE}[rank], all[] = {any, any, any};
    int zeros[3] = {0};
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_commit(&empty);
    CHECK(!MPI_Allreduce(NULL, NULL, rank, empty, MPI_SUM, WORLD));
    EACH_FORM {
        CHECK(!CALL(Bcast, bcast, NULL, 0, any, 0, WORLD));
        CHECK(!CALL(Allreduce, allreduce, NULL, NULL, 0, any, MPI_MAX, WORLD));
        CHECK(!CALL(Reduce_scatter, reduce_scatter, NULL, NULL, zeros, any, MPI_SUM, WORLD));
        CHECK(!CALL(Alltoallv, alltoallv, NULL, zeros, zeros, any, NULL, zeros, zeros, any, WORLD));
        CHECK(!CALL(Alltoallw, alltoallw, NULL, zeros, zeros, all, NULL, zeros, zeros, all, WORLD));
    }
}

CASE(persistent_collectives_may_start_in_different_orders, 2) {
    int values[] = {rank + 1, rank + 11}, sums[2], gathered[2][2], ones[] = {1, 1}, starts[] = {0, 1};
    MPI_Request all[4];
    for (int i = 0; i < 2; i++) {
        MPI_Allreduce_init(values + i, sums + i, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, all + i);
        MPI_Gatherv_init(values + i, 1, MPI_INT, gathered[i], ones, starts, MPI_INT, 0, WORLD,
             MPI_INFO_NULL, all + 2 + i);
    }
    for (int i = 0; i < 4; i++) MPI_Start(all + (rank ? i : 3 - i));
    MPI_Waitall(4, all, (MPI_Status[4]){0});
    HOLDS(sums, 3, 23);
    if (rank == 0) HOLDS(gathered, 1, 2, 11, 12);
}

CASE(data_moves_between_the_groups_of_an_intercommunicator, 5) {
    MPI_Comm inter = two_against_three();
    int is_low = rank < 2, root = rank == 1 ? MPI_ROOT : rank == 0 ? MPI_PROC_NULL : 1;
    EACH_FORM {
        int own = rank, all[3] = {0}, sent[] = {rank, 10 + rank, 20 + rank};
        CALL(Barrier, barrier, inter);
        CALL(Gather, gather, &own, 1, MPI_INT, all, 1, MPI_INT, root, inter);
        if (rank == 1) HOLDS(all, 2, 3, 4);
        CALL(Bcast, bcast, rank ? &own : NULL, 1, MPI_INT, root, inter);
        CHECK(own == (rank > 0));
        CALL(Scatter, scatter, sent, 1, MPI_INT, &own, 1, MPI_INT, root, inter);
        CHECK(own == (is_low ? rank : 10 * (rank - 2) + 1));
        CALL(Allgather, allgather, &rank, 1, MPI_INT, all, 1, MPI_INT, inter);
        if (is_low) HOLDS(all, 2, 3, 4); else HOLDS(all, 0, 1);
        CALL(Alltoall, alltoall, sent, 1, MPI_INT, all, 1, MPI_INT, inter);
        int tens = 10 * (is_low ? rank : rank - 2);
        if (is_low) HOLDS(all, tens + 2, tens + 3, tens + 4); else HOLDS(all, tens, tens + 1);
    }
}

CASE(neighbours_on_a_short_ring_are_told_apart_by_direction, 2) {
    MPI_Comm grid;
    MPI_Cart_create(WORLD, 3, (int[]){2, 1, 1}, (int[]){1, 1, 0}, 0, &grid);
    int own = 10 * rank + 10, other = 20 - 10 * rank, sent[] = {own, own + 1, own + 2, own + 3, 9, 9};
    EACH_FORM {
        int got[6] = {0};
        CALL(Neighbor_alltoall, neighbor_alltoall, sent, 1, MPI_INT, got, 1, MPI_INT, grid);
        HOLDS(got, other + 1, other, own + 3, own + 2, 0, 0);
        CALL(Neighbor_allgather, neighbor_allgather, sent, 1, MPI_INT, got, 1, MPI_INT, grid);
        HOLDS(got, other, other, own, own, 0, 0);
    }
}

CASE(a_mistake_that_all_ranks_make_leaves_the_communicator_usable, 3) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int own = 1, all[6], sum, counts[] = {1, -1, 1}, starts[] = {0, 1, 2}, at_root = rank == 0;
    EACH_FORM {
        FAILS(MPI_ERR_ROOT, CALL(Bcast, bcast, &own, 1, MPI_INT, 3, WORLD));
        FAILS(MPI_ERR_COUNT, CALL(Bcast, bcast, &own, -1, MPI_INT, 0, WORLD));
        FAILS(MPI_ERR_TYPE, CALL(Allgather, allgather, &own, 1, MPI_DATATYPE_NULL, all, 1, MPI_INT, WORLD));
        FAILS(MPI_ERR_TRUNCATE, CALL(Alltoall, alltoall, all, 2, MPI_INT, starts, 1, MPI_INT, WORLD));
        FAILS(MPI_ERR_BUFFER, CALL(Allreduce, allreduce, &own, &own, 1, MPI_INT, MPI_SUM, WORLD));
        FAILS(MPI_ERR_BUFFER, CALL(Allgather, allgather, &own, 1, MPI_INT, MPI_IN_PLACE, 1, MPI_INT, WORLD));
        FAILS(MPI_ERR_OP, CALL(Scan, scan, &own, &sum, 1, MPI_INT, MPI_OP_NULL, WORLD));
        FAILS(MPI_ERR_COUNT, CALL(Alltoallv, alltoallv, all, counts, starts, MPI_INT, all + 3,
             counts, starts, MPI_INT, WORLD));
        FAILS(MPI_ERR_TOPOLOGY, CALL(Neighbor_allgather, neighbor_allgather, &own, 1, MPI_INT, all, 1, MPI_INT, WORLD));
    }
    /* Only the root can see these. */
    CHECK(class_of(MPI_Gather(&own, 1, MPI_INT, all, -1, MPI_INT, 0, WORLD)) == at_root * MPI_ERR_COUNT);
    CHECK(class_of(MPI_Reduce(&own, &own, 1, MPI_INT, MPI_SUM, 0, WORLD)) == at_root * MPI_ERR_BUFFER);
    CHECK(class_of(MPI_Gatherv(&own, 1, MPI_INT, all, counts, starts, MPI_INT, 0, WORLD)) == at_root * MPI_ERR_COUNT);
    FAILS((at_root ? MPI_ERR_COUNT : MPI_ERR_OTHER), MPI_Scatterv(all, counts, starts, MPI_INT,
         &own, 1, MPI_INT, 0, WORLD));
    CHECK(MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, WORLD) == MPI_SUCCESS && sum == 3);
    CHECK(MPI_Gatherv(&rank, 1, MPI_INT, all, (int[]){1, 1, 1}, starts, MPI_INT, 0, WORLD) == MPI_SUCCESS);
    if (at_root) HOLDS(all, 0, 1, 2);
}

CASE(a_mistake_of_one_rank_fails_all_and_they_can_still_finalize, 3) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int sum;
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    CHECK(MPI_Scatter(NULL, 1, MPI_INT, &sum, 1, MPI_INT, 0, copy) != MPI_SUCCESS && MPI_Barrier(copy) != MPI_SUCCESS);
    CHECK(MPI_Allreduce(&rank, &sum, rank == 1 ? -1 : 1, MPI_INT, MPI_SUM, WORLD) != MPI_SUCCESS);
}
