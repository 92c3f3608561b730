/* Groups, communicators and intercommunicators. */

#include "rig.h"

#include <malloc.h>
#include <pthread.h>

/* Whether a group has just these ranks of the world. It frees the group. */
static int has(MPI_Group group, int count, const int *expected) {
    int all[] = {0, 1, 2, 3}, found[4], actual;
    MPI_Group world;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_size(group, &actual);
    MPI_Group_translate_ranks(group, actual, all, world, found);
    MPI_Group_free(&group), MPI_Group_free(&world);
    return actual == count && memcmp(found, expected, count * sizeof *found) == 0;
}
#define HAS(group, ...) has(group, LENGTH(((int[]){__VA_ARGS__})), (int[]){__VA_ARGS__})

static MPI_Group group_of(MPI_Comm comm) {
    MPI_Group group;
    MPI_Comm_group(comm, &group);
    return group;
}

static MPI_Group pair(int first, int second) {
    MPI_Group world = group_of(WORLD), group;
    MPI_Group_incl(world, 2, (int[]){first, second}, &group);
    MPI_Group_free(&world);
    return group;
}

/* Sends a number round a communicator's ring, and gives what came from any rank. */
static int pass(MPI_Comm comm, int number) {
    int own, count;
    MPI_Status status;
    MPI_Comm_rank(comm, &own), MPI_Comm_size(comm, &count);
    MPI_Sendrecv_replace(&number, 1, MPI_INT, (own + 1) % count, 0, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &status);
    CHECK(status.MPI_SOURCE == (own + count - 1) % count);
    return number;
}

CASE(groups_keep_the_order_that_the_standard_gives, 4) {
    MPI_Group world = group_of(WORLD), odd = pair(3, 1), low = pair(0, 1), made;
    int result;
    CHECK(!MPI_Group_union(odd, low, &made) && HAS(made, 3, 1, 0));
    CHECK(!MPI_Group_intersection(world, odd, &made) && HAS(made, 1, 3));
    CHECK(!MPI_Group_difference(odd, low, &made) && HAS(made, 3));
    CHECK(!MPI_Group_excl(world, 2, (int[]){2, 0}, &made) && HAS(made, 1, 3));
    CHECK(!MPI_Group_range_incl(world, 2, (int[][3]){{3, 0, -2}, {0, 0, INT32_MIN}}, &made) && HAS(made, 3, 1, 0));
    CHECK(!MPI_Group_range_excl(world, 1, (int[][3]){{0, 3, 3}}, &made) && HAS(made, 1, 2));
    CHECK(!MPI_Group_incl(world, 0, NULL, &made) && made == MPI_GROUP_EMPTY && !MPI_Group_free(&made));
    CHECK(!MPI_Group_compare(odd, pair(1, 3), &result) && result == MPI_SIMILAR);
    CHECK(!MPI_Group_compare(odd, low, &result) && result == MPI_UNEQUAL);
    CHECK(!MPI_Group_rank(odd, &result) && result == (rank == 3 ? 0 : rank == 1 ? 1 : MPI_UNDEFINED));

    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_RANK, MPI_Group_incl(world, 2, (int[]){1, 1}, &made));
    FAILS(MPI_ERR_RANK, MPI_Group_range_incl(world, 1, (int[][3]){{0, INT32_MAX, 1}}, &made));
    FAILS(MPI_ERR_ARG, MPI_Group_range_incl(world, 1, (int[][3]){{0, 1, 0}}, &made));
    FAILS(MPI_ERR_ARG, MPI_Group_range_excl(world, 1, (int[][3]){{2, 1, 1}}, &made));
}

CASE(communicators_made_in_different_orders_keep_their_messages_apart, 2) {
    MPI_Comm parents[2], made[8];
    MPI_Request request;
    MPI_Comm_dup(WORLD, &parents[0]), MPI_Comm_dup(WORLD, &parents[1]);
    for (int i = 0; i < 4; i++) {
        MPI_Comm_idup(parents[(i ^ rank) % 2], &made[i ^ rank], &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    /* One that only some get must not put the ranks out of step. */
    MPI_Comm_create(WORLD, rank ? MPI_GROUP_EMPTY : group_of(MPI_COMM_SELF), &made[4]);
    CHECK((made[4] == MPI_COMM_NULL) == rank);
    MPI_Comm_create(WORLD, pair(0, 1), &made[4]), MPI_Comm_split(WORLD, 0, 0, &made[5]);
    MPI_Comm_create_group(WORLD, pair(0, 1), 0, &made[6]), MPI_Comm_create_group(WORLD, pair(0, 1), 0, &made[7]);
    for (int i = 0; i < LENGTH(made); i++) {
        int which = rank ? LENGTH(made) - 1 - i : i, number = rank ? -1 : i;
        if (rank) MPI_Recv(&number, 1, MPI_INT, 0, 0, made[which], MPI_STATUS_IGNORE);
        else MPI_Send(&number, 1, MPI_INT, 1, 0, made[which]);
        CHECK(number == which);
    }
}

CASE(a_split_orders_by_key_and_inherits_the_error_handler, 4) {
    MPI_Comm part, world = WORLD;
    int result;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_split(WORLD, rank == 1 ? MPI_UNDEFINED : 7, rank == 3 ? -5 : 0, &part);
    CHECK(rank == 1 ? part == MPI_COMM_NULL : HAS(group_of(part), 3, 0, 2) && pass(part, 5) == 5);
    if (rank != 1) FAILS(MPI_ERR_GROUP, MPI_Comm_create(part, pair(0, 1), &part));
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &part);
    CHECK(!MPI_Comm_compare(WORLD, part, &result) && result == MPI_SIMILAR);
    CHECK(!MPI_Comm_disconnect(&part) && part == MPI_COMM_NULL);
    CHECK(!MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_UNGUIDED, 0, MPI_INFO_NULL, &part) && part == MPI_COMM_NULL);
    FAILS(MPI_ERR_ARG, MPI_Comm_split(WORLD, -3, 0, &part));
    FAILS(MPI_ERR_ARG, MPI_Comm_split_type(WORLD, 999, 0, MPI_INFO_NULL, &part));
    FAILS(MPI_ERR_COMM, MPI_Comm_free(&world));
    FAILS(MPI_ERR_COMM, MPI_Comm_remote_size(WORLD, &result));
}

static int count_deletion(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)state;
    return ++*(int *)value < 0;
}

CASE(a_duplicate_has_attributes_and_no_name_and_outlives_being_freed, 2) {
    MPI_Comm copy;
    MPI_Request request;
    MPI_Status status;
    char name[MPI_MAX_OBJECT_NAME];
    int key, deletions = 0, result;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, count_deletion, &key, NULL);
    MPI_Comm_set_attr(WORLD, key, &deletions), MPI_Comm_dup(WORLD, &copy), MPI_Comm_delete_attr(WORLD, key);
    CHECK(!MPI_Comm_compare(WORLD, copy, &result) && result == MPI_CONGRUENT);
    CHECK(!MPI_Comm_get_name(WORLD, name, &result) && strcmp(name, "MPI_COMM_WORLD") == 0);
    CHECK(!MPI_Comm_get_name(copy, name, &result) && result == 0);
    MPI_Irecv(&result, 1, MPI_INT, MPI_ANY_SOURCE, 0, copy, &request);
    MPI_Send(&rank, 1, MPI_INT, !rank, 0, copy);
    MPI_Comm_free(&copy), MPI_Wait(&request, &status);
    CHECK(deletions == 2 && result == !rank && status.MPI_SOURCE == !rank);
}

static void *create_by_tag(void *tag) {
    for (int round = 0; round < 10; round++) {
        MPI_Comm made;
        MPI_Comm_create_group(WORLD, group_of(WORLD), (intptr_t)tag, &made);
        CHECK(pass(made, (intptr_t)tag * 100 + round) == (intptr_t)tag * 100 + round);
        MPI_Comm_free(&made);
    }
    return NULL;
}

THREADED_CASE(threads_make_communicators_of_one_group_at_once, 4) {
    pthread_t threads[3];
    for (intptr_t i = 0; i < 3; i++) pthread_create(&threads[i], NULL, create_by_tag, (void *)((i + rank) % 3));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}

CASE(freed_communicators_leave_no_memory_behind, 1) {
    MPI_Group alone = group_of(WORLD);
    size_t used[2];
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 3000; i++) {
            MPI_Comm copy, part, made;
            MPI_Comm_dup(WORLD, &copy), MPI_Comm_split(copy, i, 0, &part), MPI_Barrier(part);
            MPI_Comm_create_group(WORLD, alone, round * 3000 + i, &made);
            CHECK(pass(made, i) == i);
            MPI_Comm_free(&copy), MPI_Comm_free(&part), MPI_Comm_free(&made);
        }
        used[round] = mallinfo2().uordblks + mallinfo2().hblkhd;
    }
    CHECK(used[1] < used[0] + 3000 * 8);
}

CASE(an_intercommunicator_is_copied_split_and_merged, 4) {
    MPI_Comm side, inter, made;
    MPI_Group remote;
    MPI_Status status;
    int is_alone = rank == 1, number = -1, result;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_split(WORLD, is_alone, -rank, &side);
    /* Only the leaders' bridge matters, and the rest of a side hears of its leader's mistake. */
    FAILS(MPI_ERR_RANK, MPI_Intercomm_create(side, 0, WORLD, 9, 0, &inter));
    FAILS(MPI_ERR_COMM, MPI_Intercomm_create(WORLD, 0, WORLD, 0, 0, &inter));
    CHECK(!MPI_Intercomm_create(side, !is_alone, rank % 3 ? WORLD : MPI_COMM_NULL, is_alone ? 2 : 1, 5, &inter));
    CHECK(!MPI_Comm_dup(inter, &made) && !MPI_Comm_remote_group(made, &remote));
    CHECK(is_alone ? HAS(remote, 3, 2, 0) : HAS(remote, 1));
    CHECK(!MPI_Comm_compare(inter, made, &result) && result == MPI_CONGRUENT);
    CHECK(!MPI_Comm_compare(inter, side, &result) && result == MPI_UNEQUAL);
    if (rank == 0) MPI_Send(&rank, 1, MPI_INT, 0, 0, made);
    if (is_alone) MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, 0, made, &status);
    CHECK(!is_alone || (number == 0 && status.MPI_SOURCE == 2));

    CHECK(!MPI_Comm_split(inter, rank == 2, rank, &made) && (made == MPI_COMM_NULL) == (rank == 2));
    if (is_alone) CHECK(!MPI_Comm_remote_group(made, &remote) && HAS(remote, 0, 3));
    CHECK(!MPI_Comm_create(inter, is_alone ? group_of(side) : pair(2, 3), &made) && (made == MPI_COMM_NULL) == !rank);
    if (is_alone) CHECK(!MPI_Comm_remote_group(made, &remote) && HAS(remote, 2, 3));
    CHECK(!MPI_Intercomm_merge(inter, is_alone, &made) && HAS(group_of(made), 3, 2, 0, 1) && pass(made, 1));
    CHECK(!MPI_Intercomm_merge(inter, !is_alone, &made) && HAS(group_of(made), 1, 3, 2, 0) && pass(made, 1));
    FAILS(MPI_ERR_ARG, MPI_Intercomm_merge(inter, rank == 0, &made));
    FAILS(MPI_ERR_COMM, MPI_Cart_create(inter, 0, NULL, NULL, 0, &made));
}

CASE(groups_alone_make_communicators_with_a_given_error_handler, 3) {
    MPI_Group ends = pair(2, 0), own = rank == 1 ? group_of(MPI_COMM_SELF) : ends, remote, middle;
    MPI_Errhandler returning = MPI_ERRORS_RETURN;
    MPI_Comm made;
    MPI_Group_difference(group_of(WORLD), ends, &middle);
    CHECK(!MPI_Comm_create_from_group(own, "a name", MPI_INFO_NULL, returning, &made) && pass(made, 4) == 4);
    FAILS(MPI_ERR_RANK, MPI_Send(NULL, 0, MPI_INT, 2, 0, made));
    /* Only a leader needs the remote group. */
    remote = rank == 0 ? MPI_GROUP_NULL : rank == 1 ? ends : middle;
    FAILS(MPI_ERR_RANK, MPI_Intercomm_create_from_groups(own, 0, remote, 2, "", MPI_INFO_NULL, returning, &made));
    CHECK(!MPI_Intercomm_create_from_groups(own, 0, remote, 0, "", MPI_INFO_NULL, returning, &made));
    CHECK(!MPI_Comm_remote_group(made, &remote) && (rank == 1 ? HAS(remote, 2, 0) : HAS(remote, 1)));
    CHECK(!MPI_Comm_create_from_group(MPI_GROUP_EMPTY, "", MPI_INFO_NULL, returning, &made) && made == MPI_COMM_NULL);
}
