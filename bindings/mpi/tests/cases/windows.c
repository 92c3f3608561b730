/* Windows of every flavor, and one-sided access to them. */

#include <complex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include "rig.h"

enum flavor { CREATED, OVER_ALLOC_MEM, ALLOCATED, SHARED, DYNAMIC, FLAVORS };
enum { BYTES = 1 << 17, INTS = BYTES / sizeof(int) };

/* A zeroed window of BYTES at each rank, whose displacements are in bytes from `at[rank]`. */
static MPI_Win win;
static void *own;
static MPI_Aint at[4];

static void make(enum flavor flavor) {
    memset(at, 0, sizeof at);
    if (flavor == CREATED || flavor == DYNAMIC) own = malloc(BYTES);
    if (flavor == OVER_ALLOC_MEM) MPI_Alloc_mem(BYTES + 64, MPI_INFO_NULL, &own), own = (char *)own + 64;
    if (flavor <= OVER_ALLOC_MEM) MPI_Win_create(own, BYTES, 1, MPI_INFO_NULL, WORLD, &win);
    if (flavor == ALLOCATED) MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, WORLD, &own, &win);
    if (flavor == SHARED) MPI_Win_allocate_shared(BYTES, 1, MPI_INFO_NULL, WORLD, &own, &win);
    memset(own, 0, BYTES);
    if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
        MPI_Win_attach(win, own, BYTES);
        MPI_Allgather(&(MPI_Aint){(MPI_Aint)own}, 1, MPI_AINT, at, 1, MPI_AINT, WORLD);
    }
    MPI_Barrier(WORLD);
}

static void unmake(enum flavor flavor) {
    MPI_Win_free(&win);
    CHECK(win == MPI_WIN_NULL);
    if (flavor == CREATED || flavor == DYNAMIC) free(own);
    if (flavor == OVER_ALLOC_MEM) MPI_Free_mem((char *)own - 64);
}

#define EACH_FLAVOR for (enum flavor flavor = 0; flavor < FLAVORS && (make(flavor), 1); unmake(flavor++))
#define NEXT ((rank + 1) % size)
#define PREVIOUS ((rank + size - 1) % size)

CASE(windows_leave_the_program_descriptors, 2) {
    enum { MANY = 160 };
    MPI_Win wins[MANY];
    int *bases[MANY], one = 1;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = 64;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    for (int i = 0; i < MANY; i++) {
        (i % 2 ? MPI_Win_allocate_shared : MPI_Win_allocate)(sizeof i, sizeof i, MPI_INFO_NULL, WORLD, &bases[i], &wins[i]);
        *bases[i] = i;
        MPI_Win_fence(0, wins[i]);
        for (int target = 0; target < size; target++) MPI_Accumulate(&one, 1, MPI_INT, target, 0, 1, MPI_INT, MPI_SUM, wins[i]);
        MPI_Win_fence(0, wins[i]);
        CHECK(*bases[i] == i + size);
    }
    for (int i = 0; i < 12; i++) CHECK(fopen("/dev/null", "r"));
    for (int i = 0; i < MANY; i++) MPI_Win_free(&wins[i]);
}

static MPI_Group only(int member) {
    MPI_Group all, one;
    MPI_Win_get_group(win, &all);
    MPI_Group_incl(all, 1, &member, &one);
    MPI_Group_free(&all);
    return one;
}

CASE(every_kind_of_epoch_completes_puts_and_gets_on_every_flavor, 3) {
    static int out[INTS], in[INTS];
    EACH_FLAVOR {
        MPI_Group origin = only(PREVIOUS), target = only(NEXT);
        for (int kind = 0; kind < 4; kind++) {
            for (int is_get = 0; is_get < 2; is_get++) {
                for (int i = 0; i < INTS; i++) out[i] = i + rank + kind, in[i] = -1;
                if (kind == 0) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
                if (kind == 1) MPI_Win_post(origin, 0, win), MPI_Win_start(target, 0, win);
                if (kind == 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, NEXT, 0, win);
                if (kind == 3) MPI_Win_lock_all(0, win);
                if (is_get) MPI_Get(in, INTS, MPI_INT, NEXT, at[NEXT], INTS, MPI_INT, win);
                else MPI_Put(out, INTS, MPI_INT, NEXT, at[NEXT], INTS, MPI_INT, win);
                MPI_Put(out, 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT, win);
                MPI_Get(NULL, 0, MPI_INT, NEXT, 0, 0, MPI_INT, win);
                if (kind == 0) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
                if (kind == 1) MPI_Win_complete(win);
                for (int is_over = 0; kind == 1 && !is_over;) is_get ? MPI_Win_test(win, &is_over) : (is_over = !MPI_Win_wait(win));
                if (kind == 2) MPI_Win_unlock(NEXT, win);
                if (kind == 3) MPI_Win_unlock_all(win);
                if (kind >= 2) MPI_Barrier(WORLD);
                CHECK(is_get ? !memcmp(in, out, BYTES) : ((int *)own)[INTS - 1] == INTS - 1 + PREVIOUS + kind);
                MPI_Barrier(WORLD);
            }
        }
        MPI_Group_free(&origin), MPI_Group_free(&target);
    }
}

CASE(any_datatype_serves_at_the_origin_the_target_and_the_result, 2) {
    enum { N = 12 };
    MPI_Datatype types[5];
    MPI_Type_vector(N / 2, 2, 5, MPI_INT, &types[0]);
    MPI_Type_create_subarray(3, (int[]){4, 4, 4}, (int[]){2, 3, 2}, (int[]){1, 0, 2}, MPI_ORDER_C, MPI_INT, &types[1]);
    MPI_Type_indexed(7, (int[]){1, 1, 1, 3, 2, 2, 2}, (int[]){40, 43, 46, 2, 20, 10, 30}, MPI_INT, &types[2]);
    MPI_Type_create_indexed_block(N, 1, (int[]){11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0}, MPI_INT, &types[3]);
    MPI_Type_create_indexed_block(N, 1, (int[]){0, 2, 4, 6, 3, 5, 7, 9, 20, 22, 24, 26}, MPI_INT, &types[4]);
    for (int i = 0; i < LENGTH(types); i++) MPI_Type_commit(&types[i]);
    EACH_FLAVOR {
        MPI_Win_lock_all(0, win);
        for (int i = 0; i < LENGTH(types); i++) {
            MPI_Datatype here = types[i], there = types[(i + 1) % LENGTH(types)], result = types[(i + 2) % LENGTH(types)];
            int numbers[64], old[64], whole[64], expected[64] = {0}, sent[N], fetched[N], sums[N];
            for (int k = 0; k < 64; k++) numbers[k] = 100 + k;
            MPI_Pack(numbers, 1, here, sent, sizeof sent, &(int){0}, WORLD);
            for (int k = 0; k < N; k++) sums[k] = 2 * sent[k];
            MPI_Unpack(sums, sizeof sums, &(int){0}, expected, 1, there, WORLD);

            MPI_Aint place = at[NEXT] + i * sizeof whole;
            MPI_Request request;
            MPI_Put(numbers, 1, here, NEXT, place, 1, there, win);
            MPI_Win_flush(NEXT, win);
            MPI_Rget_accumulate(numbers, 1, here, old, 1, result, NEXT, place, 1, there, MPI_SUM, win, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Pack(old, 1, result, fetched, sizeof fetched, &(int){0}, WORLD);
            CHECK(!memcmp(fetched, sent, sizeof sent));
            MPI_Win_flush_all(win);
            MPI_Get(whole, 64, MPI_INT, NEXT, place, 64, MPI_INT, win);
            MPI_Get(fetched, N, MPI_INT, NEXT, place, 1, there, win);
            MPI_Win_flush_local(NEXT, win);
            CHECK(!memcmp(whole, expected, sizeof whole) && !memcmp(fetched, sums, sizeof sums));
        }
        MPI_Win_unlock_all(win);
    }
    for (int i = 0; i < LENGTH(types); i++) MPI_Type_free(&types[i]);
}

CASE(thousands_of_irregular_blocks_and_of_calls_need_no_flush_between_them, 2) {
    enum { BLOCKS = 9000 };
    static int places[BLOCKS], numbers[BLOCKS], back[BLOCKS];
    MPI_Datatype backwards;
    MPI_Request request;
    for (int i = 0; i < BLOCKS; i++) places[i] = 2 * (BLOCKS - i), numbers[i] = i;
    MPI_Type_create_indexed_block(BLOCKS, 1, places, MPI_INT, &backwards), MPI_Type_commit(&backwards);
    make(CREATED);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    for (int i = 0; i < BLOCKS; i++) MPI_Put(&numbers[i], 1, MPI_INT, NEXT, places[i] * sizeof(int), 1, MPI_INT, win);
    MPI_Win_flush_all(win);
    MPI_Rget(back, BLOCKS, MPI_INT, NEXT, 0, 1, backwards, win, &request);
    MPI_Type_free(&backwards);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(back, numbers, sizeof back));
    MPI_Win_unlock_all(win);
    unmake(CREATED);
}

/* Each rank combines MANY elements of `operand` into rank 0's window at `place`, where all are `first`. */
enum { MANY = 300 };
#define COMBINES(type, datatype, op, place, first, operand, holds)                                                    \
    do {                                                                                                              \
        type values[MANY], it;                                                                                        \
        for (int i = 0; i < MANY; i++) values[i] = first;                                                             \
        if (rank == 0) MPI_Accumulate(values, MANY, datatype, 0, place, MANY, datatype, MPI_REPLACE, win);            \
        MPI_Win_fence(0, win);                                                                                        \
        for (int i = 0; i < MANY; i++) values[i] = operand;                                                           \
        MPI_Accumulate(values, MANY, datatype, 0, place, MANY, datatype, op, win);                                    \
        MPI_Win_fence(0, win);                                                                                        \
        MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, values, MANY, datatype, 0, place, MANY, datatype, MPI_NO_OP, win); \
        MPI_Win_fence(0, win);                                                                                        \
        for (int i = 0; i < MANY; i++) it = values[i], CHECK(holds);                                                  \
    } while (0)

CASE(accumulates_take_every_class_of_type_at_any_offset, 2) {
    typedef struct { double value; int index; } double_int;
    typedef struct { long double value; int index; } long_double_int;
    typedef struct { short value; int index; } short_int;
    for (enum flavor flavor = CREATED; flavor <= ALLOCATED; flavor += 2) {
        make(flavor);
        MPI_Win_fence(0, win);
        for (int place = 0; place <= 3; place += 3) {
            COMBINES(double, MPI_DOUBLE, MPI_SUM, place, i, 0.25, it == i + 0.5);
            COMBINES(signed char, MPI_SIGNED_CHAR, MPI_MIN, place, 5, -rank, it == -1);
            COMBINES(unsigned, MPI_UNSIGNED, MPI_MAX, place, 5, -rank, it == ~0u);
            COMBINES(long, MPI_LONG, MPI_BXOR, place, 7, 1 << rank, it == 4);
            COMBINES(unsigned char, MPI_BYTE, MPI_SUM, place, 200, 30, it == 4);
            COMBINES(int, MPI_INT, MPI_LAND, place, 2, i % 2 * 4, it == i % 2);
            COMBINES(long double, MPI_LONG_DOUBLE, MPI_PROD, place, i, 3, it == 9 * i);
            COMBINES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_SUM, place, i, 1 + I, it == i + 2 + 2 * I);
            COMBINES(float complex, MPI_C_FLOAT_COMPLEX, MPI_PROD, place, i, I, it == -i);
            COMBINES(double_int, MPI_DOUBLE_INT, MPI_MAXLOC, place, ((double_int){0, 9}), ((double_int){i + rank, rank}),
                     it.value == i + 1 && it.index == 1);
            COMBINES(long_double_int, MPI_LONG_DOUBLE_INT, MPI_MINLOC, place, ((long_double_int){i, 9}),
                     ((long_double_int){i, 3 - rank}), it.value == i && it.index == 2);
            COMBINES(short_int, MPI_SHORT_INT, MPI_MINLOC, place, ((short_int){0, 9}), ((short_int){-1 - i - rank, i << 16}),
                     it.value == -2 - i && it.index == i << 16);
        }
        unmake(flavor);
    }
}

enum { TURNS = 30 };

static void *count_in_every_way(void *unused) {
    long one = 1, seen, guess, pair[2] = {1, 1};
    for (int turn = 0; turn < TURNS; turn++) {
        MPI_Accumulate(pair, 2, MPI_LONG, 0, at[0], 2, MPI_LONG, MPI_SUM, win);
        MPI_Fetch_and_op(&one, &seen, MPI_LONG, 0, at[0], MPI_SUM, win);
        MPI_Win_flush(0, win);
        do {
            long next = (guess = seen) + 1;
            MPI_Compare_and_swap(&next, &guess, &seen, MPI_LONG, 0, at[0], win);
            MPI_Win_flush_local(0, win);
        } while (seen != guess);
    }
    return unused;
}

THREADED_CASE(all_kinds_of_update_are_atomic_together_from_threads_and_from_the_owner, 2) {
    EACH_FLAVOR {
        pthread_t other;
        MPI_Win_lock_all(0, win);
        pthread_create(&other, NULL, count_in_every_way, NULL);
        count_in_every_way(NULL);
        pthread_join(other, NULL);
        MPI_Win_unlock_all(win);
        MPI_Barrier(WORLD);
        CHECK(rank != 0 || *(long *)own == 3 * TURNS * 2 * size);
    }
}

CASE(a_target_that_makes_no_call_is_locked_and_updated_in_order, 2) {
    EACH_FLAVOR {
        int values[100], old;
        while (rank == 1 && *(volatile int *)own != -1) sched_yield();
        if (rank == 1) continue;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        for (int i = 0; i < 100; i++) values[i] = i, MPI_Accumulate(&values[i], 1, MPI_INT, 1, at[1], 1, MPI_INT, MPI_REPLACE, win);
        MPI_Fetch_and_op(&(int){-1}, &old, MPI_INT, 1, at[1], MPI_REPLACE, win);
        MPI_Win_unlock(1, win);
        CHECK(old == 99);
    }
}

CASE(locks_exclude_and_lock_all_never_deadlocks_with_those_who_wait, 4) {
    make(ALLOCATED);
    for (int turn = 0; turn < 20; turn++) {
        int target = rank % 2, seen[2];
        if (rank < 2) {
            MPI_Win_lock_all(0, win);
            MPI_Get(seen, 2, MPI_INT, 1 - target, 0, 2, MPI_INT, win);
            MPI_Win_unlock_all(win);
            CHECK(seen[0] == seen[1]);
            continue;
        }
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target ^= turn % 2, 0, win);
        for (int i = 0; i < 2; i++) {
            MPI_Get(&seen[i], 1, MPI_INT, target, 4 * i, 1, MPI_INT, win);
            MPI_Win_flush(target, win);
            MPI_Put((seen[i]++, &seen[i]), 1, MPI_INT, target, 4 * i, 1, MPI_INT, win);
        }
        MPI_Win_unlock(target, win);
    }
    MPI_Barrier(WORLD);
    CHECK(((int *)own)[1] == (rank < 2 ? 20 : 0));
    unmake(ALLOCATED);
}

CASE(shared_parts_lie_side_by_side_and_can_be_loaded, 3) {
    char *mine, *first, *last;
    MPI_Aint len;
    int unit;
    MPI_Win_allocate_shared(3 * rank, rank + 1, MPI_INFO_NULL, WORLD, &mine, &win);
    MPI_Win_shared_query(win, MPI_PROC_NULL, &len, &unit, &first);
    CHECK(len == 3 && unit == 2);
    MPI_Win_shared_query(win, 2, &len, &unit, &last);
    CHECK(len == 6 && unit == 3 && last == first + 3 && mine == (rank == 2 ? last : first));
    memset(mine, '0' + rank, 3 * rank);
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Put("x", 1, MPI_CHAR, 2, 1, 1, MPI_CHAR, win);
    MPI_Win_fence(0, win);
    CHECK(!memcmp(first, "111222x22", 9));
    MPI_Win_free(&win);

    MPI_Info info;
    MPI_Info_create(&info), MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Win_allocate_shared(rank, 1, info, WORLD, &mine, &win);
    MPI_Win_shared_query(win, 0, &len, &unit, &first), MPI_Win_shared_query(win, 2, &len, &unit, &last);
    CHECK(first == NULL && (uintptr_t)last % 4096 == 0);
    MPI_Win_free(&win), MPI_Info_free(&info);
    make(CREATED);
    MPI_Win_shared_query(win, MPI_PROC_NULL, &len, &unit, &first);
    CHECK(rank == 0 ? first == own && len == BYTES : len == 0);
    unmake(CREATED);
}

CASE(a_dynamic_window_follows_what_is_attached_now, 2) {
    static int cells[8];
    int numbers[] = {1, 2, 3, 4, 5, 6, 7, 8};
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_attach(win, cells, 8), MPI_Win_attach(win, cells + 2, 8), MPI_Win_attach(win, cells + 7, 0);
    FAILS(MPI_ERR_RMA_ATTACH, MPI_Win_attach(win, cells + 3, 8));
    MPI_Allgather(&(MPI_Aint){(MPI_Aint)cells}, 1, MPI_AINT, at, 1, MPI_AINT, WORLD);
    MPI_Win_fence(0, win);
    FAILS(MPI_SUCCESS, MPI_Put(numbers, 4, MPI_INT, NEXT, at[NEXT], 4, MPI_INT, win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(numbers, 1, MPI_INT, NEXT, at[NEXT] + 16, 1, MPI_INT, win));
    MPI_Win_fence(0, win);
    CHECK(!memcmp(cells, numbers, 16) && cells[4] == 0);
    MPI_Win_detach(win, cells), MPI_Win_detach(win, cells + 2);
    FAILS(MPI_SUCCESS, MPI_Win_detach(win, cells + 7));
    FAILS(MPI_ERR_BASE, MPI_Win_detach(win, cells));
    MPI_Win_attach(win, cells + 1, 28);
    MPI_Win_fence(0, win);
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(numbers, 1, MPI_INT, NEXT, at[NEXT], 1, MPI_INT, win));
    FAILS(MPI_SUCCESS, MPI_Put(numbers + 3, 5, MPI_INT, NEXT, at[NEXT] + 12, 5, MPI_INT, win));
    MPI_Win_fence(0, win);
    CHECK(!memcmp(cells, numbers, sizeof cells));
    MPI_Win_free(&win);
}

static int deletions;
static int count_deletion(MPI_Win window, int key, void *value, void *state) {
    (void)window, (void)key, (void)value, (void)state;
    deletions++;
    return MPI_SUCCESS;
}

CASE(a_window_has_attributes_a_name_and_hints, 1) {
    MPI_Info info;
    void *base, *value;
    int key, flag, len = 16;
    char text[MPI_MAX_OBJECT_NAME];
    MPI_Info_create(&info);
    MPI_Info_set(info, "no_locks", "true"), MPI_Info_set(info, "mpi_minimum_memory_alignment", "65536");
    MPI_Win_allocate(24, 8, info, WORLD, &base, &win);
    MPI_Alloc_mem(1, info, &value);
    CHECK((uintptr_t)base % 65536 == 0 && (uintptr_t)value % 65536 == 0);
    MPI_Free_mem(value), MPI_Info_free(&info);
    MPI_Win_get_info(win, &info), MPI_Info_get_string(info, "no_locks", &len, text, &flag), MPI_Info_free(&info);
    CHECK(flag && !strcmp(text, "true"));
    CHECK(!MPI_Win_get_attr(win, MPI_WIN_BASE, &value, &flag) && value == base);
    CHECK(!MPI_Win_get_attr(win, MPI_WIN_SIZE, &value, &flag) && *(MPI_Aint *)value == 24);
    CHECK(!MPI_Win_get_attr(win, MPI_WIN_DISP_UNIT, &value, &flag) && *(int *)value == 8);
    CHECK(!MPI_Win_get_attr(win, MPI_WIN_CREATE_FLAVOR, &value, &flag) && *(int *)value == MPI_WIN_FLAVOR_ALLOCATE);
    CHECK(!MPI_Win_get_attr(win, MPI_WIN_MODEL, &value, &flag) && *(int *)value == MPI_WIN_UNIFIED);
    MPI_Win_set_name(win, "sash"), MPI_Win_get_name(win, text, &len);
    CHECK(len == 4 && !strcmp(text, "sash"));
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, count_deletion, &key, NULL);
    MPI_Win_set_attr(win, key, text), MPI_Win_get_attr(win, key, &value, &flag);
    MPI_Win_free(&win), MPI_Win_free_keyval(&key);
    CHECK(flag && value == text && deletions == 1);
    CHECK(!MPI_Win_get_name(win, text, &len) && !strcmp(text, "MPI_WIN_NULL"));
}

CASE(memory_of_any_size_comes_and_goes_and_carries_messages, 2) {
    char *blocks[100];
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < LENGTH(blocks); i++) MPI_Alloc_mem(i * 20000, MPI_INFO_NULL, &blocks[i]);
        for (int i = 1; i < LENGTH(blocks); i += 49) {
            blocks[i][i * 20000 - 1] = rank + round;
            MPI_Sendrecv_replace(blocks[i], i * 20000, MPI_CHAR, NEXT, 0, NEXT, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(blocks[i][i * 20000 - 1] == NEXT + round);
        }
        for (int i = 0; i < LENGTH(blocks); i++) MPI_Free_mem(blocks[i]);
    }
}

CASE(bad_arguments_and_epochs_are_refused_and_change_nothing, 2) {
    int number = 1, old;
    void *base;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_SIZE, MPI_Alloc_mem(-1, MPI_INFO_NULL, &base));
    FAILS(MPI_ERR_NO_MEM, MPI_Alloc_mem(INT64_MAX, MPI_INFO_NULL, &base));
    FAILS(MPI_ERR_BASE, MPI_Free_mem(&number));
    FAILS(MPI_ERR_DISP, MPI_Win_create(&number, 4, 0, MPI_INFO_NULL, WORLD, &win));
    FAILS((rank ? MPI_ERR_SIZE : MPI_ERR_OTHER), MPI_Win_allocate_shared(-rank, 1, MPI_INFO_NULL, WORLD, &base, &win));
    FAILS(MPI_ERR_NO_MEM, MPI_Win_allocate(INT64_MAX, 1, MPI_INFO_NULL, WORLD, &base, &win));
    FAILS(MPI_ERR_NO_MEM, MPI_Win_allocate_shared(INT64_MAX, 1, MPI_INFO_NULL, WORLD, &base, &win));
    make(ALLOCATED);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_RMA_FLAVOR, MPI_Win_attach(win, &number, 4));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Put(&number, 1, MPI_INT, NEXT, 0, 1, MPI_INT, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_unlock(NEXT, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush(NEXT, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush_all(win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_complete(win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_wait(win));
    FAILS(MPI_ERR_LOCKTYPE, MPI_Win_lock(0, NEXT, 0, win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_lock_all(MPI_MODE_NOPUT, win));
    FAILS(MPI_ERR_RANK, MPI_Win_lock(MPI_LOCK_SHARED, size, 0, win));
    MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, win);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock_all(0, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_unlock_all(win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_fence(0, win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_free(&win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Put(&number, 1, MPI_INT, rank, 0, 1, MPI_INT, win));
    FAILS(MPI_ERR_DISP, MPI_Put(&number, 1, MPI_INT, NEXT, -1, 1, MPI_INT, win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Put(&number, 1, MPI_INT, NEXT, BYTES - 3, 1, MPI_INT, win));
    FAILS(MPI_ERR_RMA_RANGE, MPI_Fetch_and_op(&number, &old, MPI_INT, NEXT, INT64_MAX, MPI_SUM, win));
    FAILS(MPI_ERR_TYPE, MPI_Put(&number, 1, MPI_INT, NEXT, 0, 1, MPI_SHORT, win));
    FAILS(MPI_ERR_BUFFER, MPI_Fetch_and_op(&number, NULL, MPI_INT, NEXT, 0, MPI_SUM, win));
    FAILS(MPI_ERR_TYPE, MPI_Accumulate(&number, 1, MPI_INT, NEXT, 0, 1, MPI_FLOAT, MPI_SUM, win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(&number, 1, MPI_FLOAT, NEXT, 0, 1, MPI_FLOAT, MPI_BOR, win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(&number, 1, MPI_INT, NEXT, 0, 1, MPI_INT, MPI_NO_OP, win));
    FAILS(MPI_ERR_TYPE, MPI_Compare_and_swap(&number, &number, &old, MPI_FLOAT, NEXT, 0, win));
    MPI_Win_unlock(NEXT, win);
    MPI_Barrier(WORLD);
    CHECK(((int *)own)[0] == 0 && ((int *)own)[INTS - 1] == 0);
    unmake(ALLOCATED);
}
