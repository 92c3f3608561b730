/* Random nested datatypes, against a naive model: a list of every basic type and its offset. */

#include "rig.h"

enum { MOST_ENTRIES = 1500, FIELDS = 5, DIMENSIONS = 4 };

typedef struct {
    MPI_Datatype handle;
    long lb, ub;
    /* Whether it has bounds, and whether those were set by resizing. */
    enum { EMPTY, NATURAL, RESIZED } bounds;
    int entries, alignment;
    struct {
        long at;
        int size;
    } map[MOST_ENTRIES];
} Model;

static int between(int low, int high) { return low + rand() % (high - low + 1); }

static long extent_of(const Model *model) { return model->ub - model->lb; }

/* Adds `count` copies of `old`, from `at`. Too many entries are counted but not stored. */
static void append(Model *to, const Model *old, long at, int count) {
    for (; count-- > 0; at += extent_of(old)) {
        for (int i = 0; i < old->entries && to->entries++ < MOST_ENTRIES; i++) {
            to->map[to->entries - 1] = old->map[i];
            to->map[to->entries - 1].at += at;
        }
        if (old->alignment > to->alignment) to->alignment = old->alignment;
        if (old->bounds == EMPTY || old->bounds < to->bounds) continue;
        if (old->bounds > to->bounds || at + old->lb < to->lb) to->lb = at + old->lb;
        if (old->bounds > to->bounds || at + old->ub > to->ub) to->ub = at + old->ub;
        to->bounds = old->bounds;
    }
}

static void resize(Model *model, long lb, long extent) {
    model->lb = lb, model->ub = lb + extent, model->bounds = RESIZED;
}

static void discard(Model *model) {
    MPI_Type_free(&model->handle);
    free(model);
}

static void make_basic(Model *model) {
    MPI_Datatype basics[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_LONG_DOUBLE, MPI_SHORT_INT};
    int which = between(0, 5), bytes = which == 5 ? 2 : 1 << which;
    MPI_Type_dup(basics[which], &model->handle);
    model->entries = 1, model->bounds = NATURAL, model->ub = model->alignment = model->map[0].size = bytes;
    if (which < 5) return;
    model->entries = 2, model->ub = 8, model->alignment = model->map[1].at = model->map[1].size = 4;
}

static void make_array(Model *model, const Model *old, int is_distributed) {
    int ndims = between(1, DIMENSIONS), order = rand() % 2 ? MPI_ORDER_C : MPI_ORDER_FORTRAN, total = 1, processes = 1;
    int sizes[DIMENSIONS], lengths[DIMENSIONS], starts[DIMENSIONS], grid[DIMENSIONS], kinds[DIMENSIONS];
    int arguments[DIMENSIONS], own = 0;
    for (int d = 0; d < ndims; d++) {
        total *= sizes[d] = between(1, 12 / ndims + 1);
        lengths[d] = between(1, sizes[d]);
        starts[d] = between(0, sizes[d] - lengths[d]);
        if (!is_distributed) continue;
        processes *= grid[d] = between(1, 3);
        starts[d] = between(0, grid[d] - 1);
        own = own * grid[d] + starts[d];
        kinds[d] = rand() % 2 ? MPI_DISTRIBUTE_BLOCK : MPI_DISTRIBUTE_CYCLIC;
        arguments[d] = kinds[d] == MPI_DISTRIBUTE_BLOCK ? MPI_DISTRIBUTE_DFLT_DARG : lengths[d];
        if (kinds[d] == MPI_DISTRIBUTE_BLOCK) lengths[d] = (sizes[d] + grid[d] - 1) / grid[d];
    }
    if (is_distributed)
        MPI_Type_create_darray(processes, own, ndims, sizes, kinds, arguments, grid, order, old->handle, &model->handle);
    else MPI_Type_create_subarray(ndims, sizes, lengths, starts, order, old->handle, &model->handle);
    for (int i = 0; i < total; i++) {
        int is_in = 1;
        for (int step = 0, rest = i; step < ndims; step++) {
            int d = order == MPI_ORDER_C ? ndims - 1 - step : step, index = rest % sizes[d];
            is_in &= is_distributed ? index / lengths[d] % grid[d] == starts[d]
                                    : index >= starts[d] && index < starts[d] + lengths[d];
            rest /= sizes[d];
        }
        append(model, old, i * extent_of(old), is_in);
    }
    resize(model, 0, total * extent_of(old));
}

static Model *make(int depth);

static void make_list(Model *model, Model *old, int kind, int depth) {
    int count = between(0, FIELDS), is_regular = rand() % 2, lengths[FIELDS] = {between(0, 3)}, indices[FIELDS];
    int step = between(-6, 6);
    MPI_Aint offsets[FIELDS];
    MPI_Datatype handles[FIELDS];
    Model *fields[FIELDS];
    for (int i = 0; i < count; i++) {
        lengths[i] = is_regular || kind % 2 ? lengths[0] : between(0, 3);
        indices[i] = is_regular ? 1 + i * step : between(-9, 9);
        offsets[i] = indices[i] * extent_of(old) + (kind < 2 ? 0 : is_regular ? i : between(0, 2));
        fields[i] = kind == 4 && rand() % 2 ? make(depth - 1) : old;
        handles[i] = fields[i]->handle;
        append(model, fields[i], offsets[i], lengths[i]);
    }
    if (kind == 0) MPI_Type_indexed(count, lengths, indices, old->handle, &model->handle);
    if (kind == 1) MPI_Type_create_indexed_block(count, lengths[0], indices, old->handle, &model->handle);
    if (kind == 2) MPI_Type_create_hindexed(count, lengths, offsets, old->handle, &model->handle);
    if (kind == 3) MPI_Type_create_hindexed_block(count, lengths[0], offsets, old->handle, &model->handle);
    if (kind == 4) MPI_Type_create_struct(count, lengths, offsets, handles, &model->handle);
    while (kind == 4 && model->bounds == NATURAL && extent_of(model) % model->alignment) model->ub++;
    while (count-- > 0)
        if (fields[count] != old) discard(fields[count]);
}

static Model *make(int depth) {
    Model *model = calloc(1, sizeof *model);
    if (depth == 0) return make_basic(model), model;
    Model *old = make(depth - 1);
    int kind = between(0, 10), count = between(1, 9), length = between(1, 3), stride = between(-3, 7);
    long bytes = stride * extent_of(old) + (kind == 6 ? 0 : between(0, 2));
    if (kind < 5) make_list(model, old, kind, depth);
    if (kind == 5) MPI_Type_contiguous(count, old->handle, &model->handle), append(model, old, 0, count);
    if (kind == 6) MPI_Type_vector(count, length, stride, old->handle, &model->handle);
    if (kind == 7) MPI_Type_create_hvector(count, length, bytes, old->handle, &model->handle);
    for (int i = 0; (kind == 6 || kind == 7) && i < count; i++) append(model, old, i * bytes, length);
    if (kind == 8) MPI_Type_create_resized(old->handle, stride, bytes, &model->handle);
    if (kind == 8) append(model, old, 0, 1), resize(model, stride, bytes);
    if (kind > 8) make_array(model, old, kind == 10);
    if (model->entries > MOST_ENTRIES || labs(extent_of(model)) > 20000) return discard(model), old;
    return discard(old), model;
}

/* Some number of a random datatype, in memory of their own. */
typedef struct {
    Model *model;
    int count, len, is_disjoint;
    /* The offset of each byte from `base`. */
    long *offsets, low, room;
    unsigned char *memory, *base;
} Sample;

static Sample sample(int most_bytes) {
    Sample it = {.model = make(between(1, 6)), .is_disjoint = 1};
    Model *model = it.model;
    int bytes;
    long high = 0;
    MPI_Type_commit(&model->handle);
    MPI_Type_size(model->handle, &bytes);
    it.count = between(1, 1 + most_bytes / (bytes + labs(extent_of(model)) / 8 + 1));
    it.offsets = malloc((it.count * bytes + 1) * sizeof *it.offsets);
    for (int i = 0; i < it.count * model->entries; i++) {
        long at = i / model->entries * extent_of(model) + model->map[i % model->entries].at;
        for (int left = model->map[i % model->entries].size; left-- > 0; at++) {
            CHECK(it.len < it.count * bytes);
            if (it.len == 0 || at < it.low) it.low = at;
            if (it.len == 0 || at >= high) high = at + 1;
            it.offsets[it.len++] = at;
        }
    }
    CHECK(it.len == it.count * bytes);
    it.room = high - it.low, it.memory = calloc(it.room + 1, 1), it.base = it.memory - it.low;
    for (int i = 0; i < it.len; i++) it.is_disjoint &= !it.base[it.offsets[i]], it.base[it.offsets[i]] = 1 + i % 251;
    return it;
}

static void drop(Sample it) { discard(it.model), free(it.offsets), free(it.memory); }

/* Its first `len` bytes are these, and the rest of its memory is zero. It is all zero afterwards. */
static int holds(Sample it, const unsigned char *packed, int len) {
    int is_right = 1;
    for (int i = 0; i < len; i++) is_right &= it.base[it.offsets[i]] == packed[i], it.base[it.offsets[i]] = 0;
    for (long i = 0; i <= it.room; i++) is_right &= !it.memory[i];
    return is_right;
}

CASE(random_datatypes_have_the_bounds_and_the_bytes_of_their_type_maps, 1) {
    for (int seed = 1; seed <= 3000; seed++) {
        srand(seed);
        Sample it = sample(seed % 16 ? 300 : 30000);
        MPI_Datatype type = it.model->handle, all;
        MPI_Aint lb, extent;
        MPI_Type_get_extent(type, &lb, &extent);
        CHECK(lb == it.model->lb && extent == extent_of(it.model));
        MPI_Type_contiguous(it.count, type, &all);
        MPI_Type_commit(&all);
        MPI_Type_get_true_extent(all, &lb, &extent);
        CHECK(lb == it.low && extent == it.room);

        unsigned char *packed = malloc(it.len + 1);
        int position = 0, entries = it.count * it.model->entries, some = between(0, entries), len = 0, found;
        MPI_Pack(it.base, it.count, type, packed, it.len, &position, WORLD);
        CHECK(position == it.len);
        for (int i = 0; i < it.len; i++) CHECK(packed[i] == it.base[it.offsets[i]]);
        memset(it.memory, position = 0, it.room);
        if (it.is_disjoint) {
            MPI_Unpack(packed, it.len, &position, it.base, 1, all, WORLD);
            CHECK(holds(it, packed, it.len));
        }

        MPI_Status status = {0};
        for (int i = 0; i < some; i++) len += it.model->map[i % it.model->entries].size;
        MPI_Status_set_elements(&status, type, some);
        MPI_Get_count(&status, MPI_BYTE, &found);
        CHECK(found == len);
        MPI_Get_elements(&status, all, &found);
        CHECK(found == some);
        MPI_Type_free(&all), free(packed), drop(it);
    }
}

CASE(messages_pass_between_random_datatypes_that_are_freed_meanwhile, 2) {
    for (int seed = 1; seed <= 150; seed++) {
        srand(seed);
        Sample from = sample(seed % 3 ? 3000 : 300000), to = sample(seed % 3 ? 3000 : 300000);
        while (!to.is_disjoint) drop(to), to = sample(3000);
        if (from.len > to.len) from.count = to.len / (from.len / from.count);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        int peer = seed % 2 ? 1 - rank : rank, len;
        memset(to.memory, 0, to.room);
        MPI_Irecv(to.base, to.count, to.model->handle, peer, 0, WORLD, &requests[0]);
        MPI_Isend(from.base, from.count, from.model->handle, peer, 0, WORLD, &requests[1]);
        MPI_Type_size(from.model->handle, &len);
        discard(from.model), discard(to.model);
        from.model = make(1), to.model = make(1);
        MPI_Waitall(2, requests, statuses);
        unsigned char *packed = malloc((len *= from.count) + 1);
        for (int i = 0; i < len; i++) packed[i] = from.base[from.offsets[i]];
        CHECK(holds(to, packed, len));
        free(packed), drop(from), drop(to);
    }
}
