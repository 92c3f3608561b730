/* Collectives and groups. The members are threads, each with an endpoint of its own. */
#include <math.h>

#include "cuda.h"

enum { SIZE = 3, ROOT = 1, GAP = -1 };
#define CALL(...) OPTIONS(byway_collective, __VA_ARGS__)
#define INPUT(array) .input = (array), .input_len = sizeof(array)
#define OUTPUT(array) .output = (array), .output_len = sizeof(array)
#define IN_PLACE(array) .input = BYWAY_IN_PLACE, OUTPUT(array)
#define HOLDS(array, type, ...) CHECK(!memcmp(array, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))

static _Thread_local byway_endpoint *endpoint;
static _Thread_local byway_group *world;
static _Thread_local uint32_t rank;

static byway_address addresses[SIZE];
static pthread_barrier_t meeting;
static void (*task)(void);

static void *be_member(void *number) {
    byway_peer members[SIZE];
    rank = (uint32_t)(uintptr_t)number;
    OK(byway_open(NULL, &endpoint));
    OK(byway_get_address(endpoint, &addresses[rank]));
    pthread_barrier_wait(&meeting);
    for (int n = 0; n < SIZE; n++) OK(byway_add_peer(endpoint, &addresses[n], sizeof *addresses, &members[n]));
    OK(byway_group_create(endpoint, 1, members, SIZE, rank, &world));
    task();
    pthread_barrier_wait(&meeting);
    /* A member that closes may find that another, to which it still owed a notice, has gone. */
    int result = byway_close(endpoint);
    CHECK(result == BYWAY_OK || byway_means_peer_gone(result));
    return NULL;
}

static void on_each_member(void (*run)(void)) {
    pthread_t threads[SIZE];
    task = run;
    pthread_barrier_init(&meeting, NULL, SIZE);
    for (uintptr_t n = 0; n < SIZE; n++) CHECK(!pthread_create(&threads[n], NULL, be_member, (void *)n));
    for (int n = 0; n < SIZE; n++) pthread_join(threads[n], NULL);
}

static void await(byway_request request) {
    OK(byway_wait(endpoint, request, NULL, PATIENTLY));
}

static byway_group *duplicate(void) {
    byway_group *group;
    OK(byway_group_duplicate(world, &group, PATIENTLY));
    return group;
}

/* ---- Every kind, against a model ---- */

/* One member's buffer of int32s, as if it were contiguous. */
typedef struct {
    size_t len, counts[SIZE], starts[SIZE];
    int32_t *values;
} Model;

static int32_t value_at(uint32_t member, size_t place) {
    return (int32_t)((member + 1) * 100000 + place);
}

/* The elements that go from one member to another. Some are none, and it is the same both ways. */
static size_t count_of(int kind, uint32_t from, uint32_t to, size_t unit) {
    switch (kind) {
    case BYWAY_GATHERV: case BYWAY_ALLGATHERV: return (from + 1) % SIZE * unit;
    case BYWAY_SCATTERV: case BYWAY_REDUCE_SCATTERV: return (to + 1) % SIZE * unit;
    case BYWAY_ALLTOALLV: return (from + to) % SIZE * unit;
    default: return unit;
    }
}

static int is_varying(int kind) {
    return count_of(kind, 0, 0, 1) != count_of(kind, 1, 1, 1);
}

static int gathers(int kind) {
    return kind == BYWAY_GATHER || kind == BYWAY_GATHERV || (kind >= BYWAY_ALLGATHER && kind <= BYWAY_ALLTOALLV);
}

static int scatters(int kind) {
    return kind == BYWAY_SCATTER || kind == BYWAY_SCATTERV || kind == BYWAY_ALLTOALL || kind == BYWAY_ALLTOALLV ||
           kind == BYWAY_REDUCE_SCATTER || kind == BYWAY_REDUCE_SCATTERV;
}

/* Varying parts lie backwards, with a gap after each. A buffer that is not in parts has one for all. */
static Model lay_out(int kind, uint32_t member, int is_output, size_t unit) {
    Model model = {0};
    int has_parts = is_output ? gathers(kind) : scatters(kind), is_displaced = has_parts && is_varying(kind);
    for (uint32_t n = 0; n < SIZE; n++) {
        uint32_t other = is_displaced ? SIZE - 1 - n : n;
        model.counts[other] = is_output ? count_of(kind, other, member, unit) : count_of(kind, member, other, unit);
        model.starts[other] = has_parts ? model.len : 0;
        model.len = model.starts[other] + model.counts[other] + (size_t)is_displaced;
    }
    return model;
}

static Model filled(Model model, int member) {
    model.values = malloc(model.len * sizeof(int32_t) + 1);
    for (size_t n = 0; n < model.len; n++) model.values[n] = member < 0 ? GAP : value_at((uint32_t)member, n);
    return model;
}

static int contributes(int kind, uint32_t from) {
    switch (kind) {
    case BYWAY_BROADCAST: case BYWAY_SCATTER: case BYWAY_SCATTERV: return from == ROOT;
    case BYWAY_GATHER: case BYWAY_GATHERV: case BYWAY_REDUCE: return rank == ROOT;
    case BYWAY_SCAN: return from <= rank;
    case BYWAY_EXCLUSIVE_SCAN: return from < rank;
    default: return 1;
    }
}

/* Writes this member's results, and nothing else. */
static void predict(int kind, size_t unit, Model output, int32_t *results) {
    int is_first = 1;
    for (uint32_t from = 0; from < SIZE; from++) {
        if (!contributes(kind, from)) continue;
        size_t start = lay_out(kind, from, 0, unit).starts[rank];
        for (size_t n = 0; n < output.counts[from]; n++) {
            int32_t *result = &results[output.starts[from] + n];
            *result = value_at(from, start + n) + (is_first || gathers(kind) ? 0 : *result);
        }
        is_first = 0;
    }
}

/* A model's values in the host's memory or a GPU's, as every `step`th int32. */
typedef struct {
    int32_t *memory;
    size_t step, len;
    int is_gpu;
    byway_layout layout;
} Real;

static int32_t *spread(Model model, size_t step) {
    int32_t *host = calloc(model.len * step + 1, sizeof *host);
    for (size_t n = 0; n < model.len; n++) host[n * step] = model.values[n];
    return host;
}

static Real realise(Model model, size_t step, int is_gpu) {
    Real real = {spread(model, step), step, model.len * step * 4, is_gpu, {4, 1, {{model.len, 4 * step}}}};
    if (is_gpu) {
        int32_t *host = real.memory;
        real.memory = (int32_t *)upload(host, real.len + 1);
        free(host);
    }
    return real;
}

/* Checks the values from `start` to `end`, and the gaps between them. Then frees both. */
static void check_and_free(Real real, Model model, size_t start, size_t end) {
    int32_t *expected = spread(model, real.step);
    int32_t *found = real.is_gpu ? (int32_t *)download(real.memory, real.len + 1) : real.memory;
    CHECK(!memcmp(found + start * real.step, expected + start * real.step, (end - start) * real.step * 4));
    if (real.is_gpu) gpu_free(real.memory);
    free(found), free(expected), free(model.values);
}

enum { BLOCKING, AS_REQUEST, PREPARED, WAYS };

static void perform(const byway_collective *call, int way) {
    byway_request request;
    byway_prepared *prepared;
    if (way == BLOCKING) {
        OK(byway_collective_run(world, call, FOREVER));
        return;
    }
    if (way == AS_REQUEST) {
        OK(byway_collective_start(world, call, &request));
    } else {
        OK(byway_collective_prepare(world, call, &prepared));
        OK(byway_prepared_start(prepared, &request));
        OK(byway_prepared_free(prepared));
    }
    await(request);
}

static void try_kind(int kind, size_t unit, int is_in_place, size_t step, int is_gpu, int way) {
    Model input = filled(lay_out(kind, rank, 0, unit), (int)rank), output = filled(lay_out(kind, rank, 1, unit), -1);
    int is_root = rank == ROOT, is_to_root = kind == BYWAY_GATHER || kind == BYWAY_GATHERV || kind == BYWAY_REDUCE;
    int gives = is_root || (kind != BYWAY_SCATTER && kind != BYWAY_SCATTERV), gets = is_root || !is_to_root;
    is_in_place |= kind == BYWAY_BROADCAST;

    /* In place, the one buffer is the input unless only the output has all the parts. */
    Model *one = is_in_place && gives && !(gets && gathers(kind) && !scatters(kind)) ? &input : &output;
    if (is_in_place && gives && one == &output) memcpy(output.values + output.starts[rank], input.values, input.len * 4);
    Model *other = one == &input ? &output : &input;
    Real first = realise(*other, step, is_gpu), second = realise(*one, step, is_gpu);
    byway_collective call = {
        .size = sizeof call, .kind = kind, .root = ROOT, .type = BYWAY_INT32, .op = BYWAY_SUM,
        .input = is_in_place ? BYWAY_IN_PLACE : gives ? first.memory : NULL, .input_len = first.len,
        .output = is_in_place || gets ? second.memory : NULL, .output_len = second.len,
        .input_layout = step > 1 ? &first.layout : NULL, .output_layout = step > 1 ? &second.layout : NULL,
        .input_counts = gives ? input.counts : NULL, .input_displacements = input.starts,
        .output_counts = gets ? output.counts : NULL, .output_displacements = output.starts,
    };
    perform(&call, way);

    /* A reduce-scatter in place may use the other parts for anything, as may a reduce away from the root. */
    size_t own = one == &input && !gathers(kind) ? input.starts[rank] : 0;
    predict(kind, unit, output, one->values + own);
    int is_partly_used = is_in_place && kind >= BYWAY_REDUCE;
    check_and_free(second, *one, is_partly_used ? own : 0, !is_partly_used ? one->len : gets ? own + output.len : 0);
    check_and_free(first, *other, 0, other->len);
}

static void try_every_kind(int is_gpu) {
    perform(CALL(.kind = BYWAY_BARRIER), AS_REQUEST);
    for (int kind = BYWAY_BROADCAST; kind <= BYWAY_EXCLUSIVE_SCAN; kind++) {
        for (int n = 0; n < 4; n++) try_kind(kind, 5, n % 2, 1 + n / 2, is_gpu, (kind + n) % WAYS);
        try_kind(kind, 20000, kind % 2, 1, is_gpu, kind % WAYS);
        try_kind(kind, 0, 0, 1, is_gpu, BLOCKING);
    }
}

static void on_the_host(void) {
    try_every_kind(0);
}

CASE(each_collective_matches_a_model) {
    on_each_member(on_the_host);
}

/* Rank 0 keeps to the host's memory. */
static void on_gpus(void) {
    use_gpu(0);
    try_every_kind(rank > 0);
}

CASE(each_collective_takes_gpu_memory) {
    use_gpu(0);
    on_each_member(on_gpus);
}

static void in_stream_order(void) {
    use_gpu(0);
    int32_t ones[] = {1, 1}, zeros[2] = {0};
    uint8_t *source = upload(ones, 8), *numbers = upload(zeros, 8), *result = upload(zeros, 8);
    CUstream stream = new_stream();
    byway_request request;
    /* The first use of a GPU may wait for all its work. */
    OK(byway_allreduce(world, BYWAY_IN_PLACE, numbers, 2, BYWAY_INT32, BYWAY_SUM, PATIENTLY));
    pthread_barrier_wait(&meeting);
    if (rank == 0) stall(stream);
    queue_copy(stream, numbers, source, 8);
    OK(byway_collective_start(world, CALL(.kind = BYWAY_ALLREDUCE, .input = BYWAY_IN_PLACE, .output = numbers,
                                          .output_len = 8, .type = BYWAY_INT32, .op = BYWAY_SUM, .after = stream), &request));
    OK(byway_hold_stream(endpoint, request, 0, stream));
    queue_copy(stream, result, numbers, 8);
    if (rank == 0) {
        GIVES(BYWAY_PENDING, byway_wait(endpoint, request, NULL, BRIEFLY));
        resume();
    }
    synchronize(stream);
    await(request);
    pthread_barrier_wait(&meeting);
    uint8_t *found = download(result, 8);
    HOLDS(found, int32_t, SIZE, SIZE);
    free(found);
}

CASE(a_collective_follows_one_stream_and_holds_it) {
    use_gpu(0);
    on_each_member(in_stream_order);
}

/* ---- Short forms and reductions ---- */

static void short_forms(void) {
    int own = 10 + (int)rank, all[SIZE] = {0}, one = own;
    OK(byway_barrier(world, FOREVER));
    OK(byway_broadcast(world, 2, &one, sizeof one, FOREVER));
    CHECK(one == 12);
    OK(byway_gather(world, ROOT, &own, rank == ROOT ? all : NULL, sizeof own, FOREVER));
    if (rank == ROOT) HOLDS(all, int, 10, 11, 12);
    OK(byway_scatter(world, ROOT, rank == ROOT ? all : NULL, &one, sizeof one, FOREVER));
    CHECK(one == own);
    one = all[ROOT] = -own;
    OK(byway_gather(world, ROOT, BYWAY_IN_PLACE, rank == ROOT ? all : &one, sizeof one, FOREVER));
    one = 0;
    OK(byway_scatter(world, ROOT, BYWAY_IN_PLACE, rank == ROOT ? all : &one, sizeof one, FOREVER));
    CHECK((rank == ROOT ? all[ROOT] : one) == -own);
    OK(byway_allgather(world, &own, all, sizeof own, PATIENTLY));
    HOLDS(all, int, 10, 11, 12);
    OK(byway_alltoall(world, BYWAY_IN_PLACE, all, sizeof own, FOREVER));
    HOLDS(all, int, own, own, own);
    OK(byway_reduce(world, ROOT, &own, &one, 1, BYWAY_INT32, BYWAY_PRODUCT, FOREVER));
    CHECK(rank != ROOT || one == 1320);

    /* Counts need no displacements, and elements may be of any size. */
    char word[3] = {'a' + rank, 'a' + rank, 0}, words[2][3];
    OK(byway_collective_run(world, CALL(.kind = BYWAY_ALLGATHERV, .input = word, .input_len = rank == 1 ? 0 : 3, OUTPUT(words),
                                        .output_counts = (size_t[]){1, 0, 1}, .element_size = 3), FOREVER));
    CHECK(!strcmp(words[0], "aa") && !strcmp(words[1], "cc"));

    /* One column of a matrix can be reduced into another. */
    double matrix[2][2] = {{rank, 0}, {2 * rank, 0}};
    byway_layout column = {8, 1, {{2, 16}}};
    OK(byway_collective_run(world, CALL(.kind = BYWAY_ALLREDUCE, .input = &matrix[0][0], .input_len = 24, .input_layout = &column,
                                        .output = &matrix[0][1], .output_len = 24, .output_layout = &column,
                                        .type = BYWAY_DOUBLE, .op = BYWAY_MAX), FOREVER));
    HOLDS(matrix, double, rank, 2, 2 * rank, 4);
}

CASE(the_short_forms_move_each_members_part) {
    on_each_member(short_forms);
}

/* The function x -> scale * x + shift. Composing them is associative, and not commutative. */
typedef struct {
    uint64_t scale, shift, count;
} Line;

static void compose(const void *left, void *right, size_t count, void *context) {
    const Line *first = left;
    Line *second = right;
    CHECK(context == &task && (first + count <= second || second + count <= first));
    for (size_t n = 0; n < count; n++) {
        second[n].shift += second[n].scale * first[n].shift;
        second[n].scale *= first[n].scale;
        second[n].count += first[n].count;
    }
}

static void add_squares(const void *left, void *right, size_t count, void *context) {
    (void)context;
    for (size_t n = 0; n < count; n++) ((double *)right)[n] = hypot(((const double *)left)[n], ((double *)right)[n]);
}

static void reductions(void) {
    /* 1 in binary16 and in bfloat16, whose sums are 3. */
    uint16_t half = 0x3c00, brain = 0x3f80;
    OK(byway_allreduce(world, BYWAY_IN_PLACE, &half, 1, BYWAY_FLOAT16, BYWAY_SUM, FOREVER));
    OK(byway_allreduce(world, BYWAY_IN_PLACE, &brain, 1, BYWAY_BFLOAT16, BYWAY_SUM, FOREVER));
    CHECK(half == 0x4200 && brain == 0x4040);

    byway_located_double places[] = {{rank == 1 ? -1 : 0, 10 + rank}, {7, 10 - rank}}, least[2];
    byway_located_int32 most = {rank == 0 ? -5 : 5, rank};
    OK(byway_allreduce(world, places, least, 2, BYWAY_DOUBLE, BYWAY_MIN_LOC, FOREVER));
    OK(byway_allreduce(world, BYWAY_IN_PLACE, &most, 1, BYWAY_INT32, BYWAY_MAX_LOC, FOREVER));
    HOLDS(least, byway_located_double, {-1, 11}, {7, 8});
    CHECK(most.value == 5 && most.index == 1);

    float mean[] = {(float)rank}, factor = 0.5f, last = (float)rank, peak = rank == 1 ? NAN : 1;
    OK(byway_collective_run(world, CALL(.kind = BYWAY_ALLREDUCE, IN_PLACE(mean), .type = BYWAY_FLOAT,
                                        .op = BYWAY_SCALED_SUM, .scalar = &factor), FOREVER));
    OK(byway_allreduce(world, BYWAY_IN_PLACE, &last, 1, BYWAY_FLOAT, BYWAY_REPLACE, FOREVER));
    OK(byway_allreduce(world, BYWAY_IN_PLACE, &peak, 1, BYWAY_FLOAT, BYWAY_MAX, FOREVER));
    CHECK(*mean == 1.5f && last == 2 && isnan(peak));

    double norm[] = {(double[]){3, 4, 12}[rank]};
    perform(CALL(.kind = BYWAY_ALLREDUCE, IN_PLACE(norm), .type = BYWAY_DOUBLE, .op = BYWAY_OWN_COMMUTATIVE,
                 .combine = add_squares), AS_REQUEST);
    CHECK(fabs(*norm - 13) < 1e-12);

    /* UndefinedBehaviorSanitizer would see it if the function got the odd addresses. */
    for (int n = 0; n < 8; n++) {
        size_t count = n % 2 ? 5000 : 1, len = count * sizeof(Line);
        int kind = n & 2 ? BYWAY_SCAN : BYWAY_ALLREDUCE;
        char *memory = malloc(len + 1), *lines = memory + n / 4;
        for (size_t m = 0; m < count; m++) memcpy(lines + m * sizeof(Line), &(Line){10, rank + 1, m}, sizeof(Line));
        perform(CALL(.kind = kind, .input = BYWAY_IN_PLACE, .output = lines, .output_len = len, .element_size = sizeof(Line),
                     .op = BYWAY_OWN_ORDERED, .combine = compose, .context = &task), n % WAYS);
        uint32_t top = kind == BYWAY_SCAN ? rank : SIZE - 1;
        uint64_t scale = (uint64_t[]){10, 100, 1000}[top], shift = (uint64_t[]){1, 12, 123}[top];
        for (size_t m = 0; m < count; m++) HOLDS(lines + m * sizeof(Line), Line, {scale, shift, (top + 1) * m});
        free(memory);
    }
}

CASE(reductions_take_halves_locations_and_the_callers_function) {
    on_each_member(reductions);
}

/* ---- Requests ---- */

static void many_at_once(void) {
    int64_t number[1], sum[1], others[SIZE];
    byway_group *group = duplicate();
    byway_prepared *prepared;
    byway_queue *queue;
    byway_request requests[2];
    byway_completion done;
    size_t count;
    OK(byway_queue_create(endpoint, &queue));
    OK(byway_collective_prepare(group, CALL(.kind = BYWAY_ALLREDUCE, INPUT(number), OUTPUT(sum), .type = BYWAY_INT64,
                                            .op = BYWAY_SUM), &prepared));
    OK(byway_group_free(group));
    for (int round = 0; round < 5; round++) {
        *number = others[rank] = round * rank;
        /* Calls on different groups may start in any order. */
        if (rank % 2) OK(byway_prepared_start(prepared, &requests[0]));
        OK(byway_collective_start(world, CALL(.kind = BYWAY_ALLGATHER, IN_PLACE(others)), &requests[1]));
        if (rank % 2 == 0) OK(byway_prepared_start(prepared, &requests[0]));
        OK(byway_queue_add(queue, requests[0], sum));
        INVALID("has not been taken", byway_prepared_start(prepared, &requests[0]));
        CHECK(requests[0] == BYWAY_NO_REQUEST);
        OK(byway_barrier(world, PATIENTLY));
        await(requests[1]);
        OK(byway_queue_wait(queue, &done, 1, &count, PATIENTLY));
        CHECK(done.result == BYWAY_OK && done.context == sum && *sum == 3 * round);
        HOLDS(others, int64_t, 0, round, 2 * round);
    }

    /* Closing the endpoint frees a prepared call, and one that is under way. */
    static int64_t left_over[4];
    byway_layout layout = {8, 1, {{2, 16}}};
    pthread_barrier_wait(&meeting);
    if (rank == 0) OK(byway_collective_start(world, CALL(.kind = BYWAY_BROADCAST, OUTPUT(left_over), .output_layout = &layout), requests));
}

CASE(collectives_run_together_and_a_prepared_one_runs_again) {
    on_each_member(many_at_once);
}

/* ---- Groups ---- */

static void check_members(byway_group *group, uint32_t size, const uint32_t *expected) {
    uint32_t ranks[SIZE];
    CHECK(byway_size(group) == size && expected[byway_rank(group)] == rank);
    OK(byway_allgather(group, &rank, ranks, sizeof rank, PATIENTLY));
    CHECK(!memcmp(ranks, expected, size * sizeof rank));
    OK(byway_group_free(group));
}

static void making_groups(void) {
    byway_group *group;
    check_members(duplicate(), SIZE, (uint32_t[]){0, 1, 2});
    OK(byway_group_split_by_host(world, &group, PATIENTLY));
    check_members(group, SIZE, (uint32_t[]){0, 1, 2});
    OK(byway_group_split(world, rank % 2 ? -7 : 7, -(int64_t)rank, &group, PATIENTLY));
    check_members(group, rank % 2 ? 1 : 2, rank % 2 ? (uint32_t[]){1} : (uint32_t[]){2, 0});
    OK(byway_group_split(world, rank ? 0 : BYWAY_NO_COLOUR, 0, &group, FOREVER));
    if (rank) {
        check_members(group, 2, (uint32_t[]){1, 2});
        OK(byway_group_select(world, (uint32_t[]){2, 1}, 2, &group));
        check_members(group, 2, (uint32_t[]){2, 1});
    } else {
        CHECK(!group);
        INVALID("must include", byway_group_select(world, (uint32_t[]){2, 1}, 2, &group));
        INVALID("no rank 3", byway_group_select(world, (uint32_t[]){0, 3}, 2, &group));
        INVALID("twice", byway_group_select(world, (uint32_t[]){0, 0}, 2, &group));
    }
    OK(byway_barrier(world, PATIENTLY));
}

CASE(groups_are_made_out_of_groups) {
    on_each_member(making_groups);
}

/* ---- Mistakes ---- */

static void mistakes(void) {
    float numbers[SIZE] = {0};
    byway_request request;
    byway_group *group;
    int is_odd = rank == 2;
    INVALID("different collectives", is_odd ? byway_barrier(duplicate(), PATIENTLY) : byway_broadcast(duplicate(), 0, numbers, 4, PATIENTLY));
    INVALID("different roots", byway_broadcast(duplicate(), is_odd, numbers, 4, PATIENTLY));
    INVALID("different lengths", byway_broadcast(duplicate(), 0, numbers, 4 + is_odd, PATIENTLY));
    INVALID("different types", byway_allreduce(duplicate(), BYWAY_IN_PLACE, numbers, 1, is_odd ? BYWAY_INT32 : BYWAY_FLOAT, BYWAY_SUM, PATIENTLY));
    INVALID("different reductions", byway_allreduce(duplicate(), BYWAY_IN_PLACE, numbers, 1, BYWAY_FLOAT, is_odd ? BYWAY_MIN : BYWAY_SUM, PATIENTLY));

    /* What this library refuses at one member leaves no other waiting. */
    INVALID(is_odd ? "`data` is NULL" : "refused", byway_broadcast(duplicate(), 0, is_odd ? NULL : numbers, 4, PATIENTLY));
    INVALID(is_odd ? "`collective` is NULL" : "refused", byway_collective_run(duplicate(), is_odd ? NULL : CALL(.kind = BYWAY_BARRIER), PATIENTLY));
    INVALID(is_odd ? "`made` is NULL" : "refused", byway_group_duplicate(duplicate(), is_odd ? NULL : &group, PATIENTLY));
    INVALID(is_odd ? "`request` is NULL" : "refused", is_odd ? byway_collective_start(duplicate(), CALL(.kind = BYWAY_BARRIER), NULL) : byway_barrier(duplicate(), PATIENTLY));

    /* A call that is cancelled or times out closes its group everywhere, until that is shrunk. */
    for (int n = 0; n < 2; n++) {
        group = duplicate();
        if (is_odd && n) {
            GIVES(BYWAY_ERR_TIMED_OUT, byway_barrier(group, BRIEFLY));
        } else if (is_odd) {
            OK(byway_collective_start(group, CALL(.kind = BYWAY_BARRIER), &request));
            OK(byway_cancel(endpoint, request));
            GIVES(BYWAY_ERR_CANCELLED, byway_wait(endpoint, request, NULL, PATIENTLY));
        }
        pthread_barrier_wait(&meeting);
        GIVES(BYWAY_ERR_INVALID, byway_barrier(group, PATIENTLY));
        OK(byway_group_shrink(group, &group, PATIENTLY));
        check_members(group, SIZE, (uint32_t[]){0, 1, 2});
    }
}

CASE(members_that_disagree_all_get_an_error) {
    on_each_member(mistakes);
}

#define REFUSED(text, ...) INVALID(text, byway_collective_run(world, CALL(__VA_ARGS__), PATIENTLY))

static void bad_arguments(void) {
    float numbers[SIZE] = {0}, one[1] = {0};
    size_t ones[SIZE] = {1, 1, 1};
    INVALID("`collective->size` is 0", byway_collective_run(world, &(byway_collective){0}, 0));
    REFUSED("0 is not a kind", .kind = 0);
    REFUSED("no rank 3", .kind = BYWAY_GATHER, .root = SIZE);
    REFUSED("type 99 is none of", .kind = BYWAY_BROADCAST, .type = 99);
    REFUSED("not both", .kind = BYWAY_BROADCAST, .type = BYWAY_FLOAT, .element_size = 4);
    REFUSED("whole number of elements", .kind = BYWAY_BROADCAST, OUTPUT(numbers), .element_size = 5);
    REFUSED("`input` is NULL", .kind = BYWAY_ALLGATHER, .input_len = 4, OUTPUT(numbers));
    REFUSED("one part for each member", .kind = BYWAY_ALLGATHER, OUTPUT(numbers));
    REFUSED("only the input", .kind = BYWAY_ALLGATHER, INPUT(one), .output = (void *)BYWAY_IN_PLACE);
    REFUSED("give BYWAY_IN_PLACE", .kind = BYWAY_ALLGATHER, .input = numbers + rank, .input_len = 4, OUTPUT(numbers));
    REFUSED("a layout spans", .kind = BYWAY_BROADCAST, OUTPUT(one), .output_layout = &(byway_layout){.block = 8});
    REFUSED("overlap", .kind = BYWAY_BROADCAST, OUTPUT(numbers), .output_layout = &(byway_layout){8, 1, {{2, 4}}});
    REFUSED("`output_counts` is NULL", .kind = BYWAY_ALLGATHERV, INPUT(one), OUTPUT(numbers));
    REFUSED("`input_counts` is NULL", .kind = BYWAY_ALLTOALLV, INPUT(one), OUTPUT(numbers), .output_counts = ones);
    REFUSED("parts overlap", .kind = BYWAY_ALLGATHERV, IN_PLACE(numbers), .output_counts = ones, .output_displacements = ones);
    REFUSED("does not lie within", .kind = BYWAY_ALLGATHERV, IN_PLACE(numbers), .output_counts = ones,
            .output_displacements = (size_t[]){0, 1, SIZE_MAX});

    REFUSED("type 0 is none of", .kind = BYWAY_SCAN, .op = BYWAY_SUM);
    REFUSED("0 is not a byway_op", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT);
    REFUSED("integers", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT16, .op = BYWAY_AND);
    REFUSED("BYWAY_REPLACE_IF", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT, .op = BYWAY_REPLACE_IF);
    REFUSED("none of BYWAY_INT32", .kind = BYWAY_SCAN, .type = BYWAY_INT8, .op = BYWAY_MIN_LOC);
    REFUSED("`scalar` is NULL", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT, .op = BYWAY_SCALED_SUM);
    REFUSED("`combine` is NULL", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT, .op = BYWAY_OWN_ORDERED);
    REFUSED("needs a `type`", .kind = BYWAY_SCAN, .op = BYWAY_OWN_ORDERED, .combine = compose);
    REFUSED("needs BYWAY_OWN_ORDERED", .kind = BYWAY_SCAN, .type = BYWAY_FLOAT, .op = BYWAY_SUM, .combine = compose);
    INVALID("byway_collective_run", byway_allreduce(world, one, numbers, 1, BYWAY_FLOAT, BYWAY_SCALED_SUM, 0));
    INVALID("length", byway_allreduce(world, BYWAY_IN_PLACE, numbers, SIZE_MAX / 2, BYWAY_FLOAT, BYWAY_SUM, 0));
    OK(byway_barrier(world, PATIENTLY));
}

CASE(bad_arguments_at_every_member_leave_the_group_open) {
    on_each_member(bad_arguments);
}
