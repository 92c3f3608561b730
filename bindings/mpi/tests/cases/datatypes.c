/* Making, decoding and packing datatypes. */

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>

#include "rig.h"

static int has_shape(MPI_Datatype type, MPI_Count bytes, MPI_Count lb, MPI_Count extent) {
    MPI_Count found[3];
    MPI_Type_size_c(type, &found[0]);
    MPI_Type_get_extent_c(type, &found[1], &found[2]);
    return found[0] == bytes && found[1] == lb && found[2] == extent;
}

static MPI_Datatype two_fields(MPI_Datatype first, MPI_Aint at, MPI_Datatype second, MPI_Aint second_at) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){at, second_at}, (MPI_Datatype[]){first, second}, &type);
    MPI_Type_commit(&type);
    return type;
}

CASE(predefined_datatypes_match_the_compilers, 1) {
    char name[MPI_MAX_OBJECT_NAME];
    int len;
    MPI_Datatype type, again;
    CHECK(has_shape(MPI_WCHAR, sizeof(wchar_t), 0, sizeof(wchar_t)) && has_shape(MPI_C_LONG_DOUBLE_COMPLEX, 32, 0, 32));
    CHECK(has_shape(MPI_SHORT_INT, 6, 0, 8) && has_shape(MPI_LONG_DOUBLE_INT, 20, 0, 32));
    MPI_Type_get_name(MPI_DOUBLE_INT, name, &len);
    CHECK(strcmp(name, "MPI_DOUBLE_INT") == 0 && len == 14);
    MPI_Type_get_value_index(MPI_LONG, MPI_INT, &type);
    CHECK(type == MPI_LONG_INT);
    MPI_Type_match_size(MPI_TYPECLASS_COMPLEX, 16, &type);
    CHECK(type == MPI_COMPLEX16);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &type);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &again);
    CHECK(type == again && has_shape(type, 8, 0, 8));
    MPI_Type_create_f90_integer(5, &type);
    CHECK(has_shape(type, 4, 0, 4));
#ifndef MPI_ABI
    CHECK(has_shape(two_fields(two_fields(MPI_LB, -3, MPI_INT, 0), 0, MPI_UB, 6), 4, -3, 9));
    CHECK(has_shape(two_fields(MPI_LB, 10, MPI_LB, 12), 0, 10, -10));
#endif
}

CASE(datatypes_of_trillions_of_blocks_can_be_made_and_received_into, 1) {
    struct {
        char letter;
        double number;
    } sent[3] = {{'a', 1}, {'b', 2}, {'c', 3}}, received[4] = {0};
    MPI_Datatype padded = two_fields(MPI_CHAR, 0, MPI_DOUBLE, 8), many, more;
    MPI_Status status;
    int count;
    MPI_Type_contiguous(100000000, padded, &many);
    MPI_Type_vector_c(1LL << 31, 1, 2, many, &more);
    MPI_Type_commit(&more);
    CHECK(has_shape(more, 900000000LL << 31, 0, 1600000000 * ((1LL << 32) - 1)));
    MPI_Type_size(more, &count);
    CHECK(count == MPI_UNDEFINED);
    MPI_Sendrecv(sent, 3, padded, 0, 0, received, 1, more, 0, 0, WORLD, &status);
    CHECK(received[2].letter == 'c' && received[2].number == 3 && received[3].letter == 0);
    MPI_Get_elements(&status, more, &count);
    CHECK(count == 6);
    MPI_Get_count(&status, more, &count);
    CHECK(count == MPI_UNDEFINED);
}

CASE(datatypes_nest_as_deeply_as_the_limit_and_no_further, 1) {
    enum { DEPTH = 4096 };
    static short sent[2 * DEPTH + 1], received[2 * DEPTH + 1];
    MPI_Datatype type = MPI_SHORT, deeper;
    MPI_Status status;
    int count;
    for (int i = 1; i <= DEPTH; i++) {
        deeper = two_fields(type, 0, i % 2 ? MPI_INT16_T : MPI_SHORT, 4 * i);
        if (i > 1) MPI_Type_free(&type);
        type = deeper, sent[2 * i] = i;
    }
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_TYPE, MPI_Type_dup(type, &deeper));
    MPI_Sendrecv(sent, 1, type, 0, 0, received, DEPTH + 1, MPI_SHORT, 0, 0, WORLD, &status);
    MPI_Get_elements(&status, type, &count);
    CHECK(count == DEPTH + 1 && received[1] == 1 && received[DEPTH] == DEPTH);
    MPI_Type_free(&type);
}

CASE(a_datatype_of_addresses_starts_at_the_bottom, 2) {
    static double far;
    int near = 7 * !rank;
    MPI_Aint addresses[2];
    far = 2.5 * !rank;
    MPI_Get_address(&near, &addresses[0]);
    MPI_Get_address(&far, &addresses[1]);
    MPI_Datatype both = two_fields(MPI_INT, addresses[0], MPI_DOUBLE, addresses[1]);
    if (rank == 0) MPI_Send(MPI_BOTTOM, 1, both, 1, 0, WORLD);
    else MPI_Recv(MPI_BOTTOM, 1, both, 0, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(near == 7 && far == 2.5);
}

static int count_deletion(MPI_Datatype type, int keyval, void *value, void *state) {
    (void)type, (void)keyval, (void)state;
    ++*(int *)value;
    return MPI_SUCCESS;
}

CASE(decoding_gives_the_arguments_and_a_datatype_that_is_freed_apart, 1) {
    MPI_Datatype inner, outer, old, copy;
    MPI_Count lengths[4], counts[3];
    MPI_Aint stride;
    int integers[3], combiner, keyval, deletions = 0;
    MPI_Type_create_hvector(2, 3, 40, MPI_INT, &inner);
    MPI_Type_create_keyval(MPI_TYPE_DUP_FN, count_deletion, &keyval, NULL);
    MPI_Type_set_attr(inner, keyval, &deletions);
    MPI_Type_create_resized_c(inner, -4, 64, &outer);
    MPI_Type_get_envelope_c(outer, &lengths[0], &lengths[1], &lengths[2], &lengths[3], &combiner);
    CHECK(combiner == MPI_COMBINER_RESIZED && memcmp(lengths, (MPI_Count[]){0, 0, 2, 1}, sizeof lengths) == 0);
    MPI_Type_get_contents_c(outer, 0, 0, 3, 1, NULL, NULL, counts, &old);
    CHECK(counts[0] == -4 && counts[1] == 64);
    MPI_Type_get_contents(old, 3, 1, 1, integers, &stride, &copy);
    CHECK(integers[0] == 2 && integers[1] == 3 && stride == 40 && copy == MPI_INT);
    MPI_Type_free(&old);
    CHECK(old == MPI_DATATYPE_NULL && deletions == 0);
    MPI_Type_dup(inner, &copy);
    MPI_Type_free(&inner), MPI_Type_free(&copy);
    CHECK(deletions == 2 && has_shape(outer, 24, -4, 64));
}

CASE(external32_is_big_endian_with_short_longs_and_ieee_long_doubles, 1) {
    struct Record {
        long integer;
        long double real;
    } records[] = {{-2, -1.5L}, {258, 1.0L / 3}, {0, LDBL_TRUE_MIN}, {INT_MIN, INFINITY}}, back[4] = {0};
    MPI_Datatype type = two_fields(MPI_LONG, 0, MPI_LONG_DOUBLE, offsetof(struct Record, real));
    unsigned char packed[80], first[24] = {0xff, 0xff, 0xff, 0xfe, 0xbf, 0xff, 0x80, [22] = 1, 2};
    MPI_Aint len, position = 0;
    MPI_Pack_external_size("external32", 4, type, &len);
    MPI_Pack_external("external32", records, 4, type, packed, len, &position);
    CHECK(len == 80 && position == 80 && memcmp(packed, first, sizeof first) == 0);
    position = 0;
    MPI_Unpack_external("external32", packed, len, &position, back, 4, type);
    for (int i = 0; i < 4; i++) CHECK(back[i].integer == records[i].integer && back[i].real == records[i].real);
    /* The number just below 2, which x87 must round up. */
    memset(packed, 0xff, 16), packed[0] = 0x3f, position = 0;
    MPI_Unpack_external("external32", packed, 16, &position, &back[0].real, 1, MPI_LONG_DOUBLE);
    CHECK(back[0].real == 2.0L - 0x1p-112L);
}

CASE(bad_datatypes_and_arguments_are_refused, 1) {
    MPI_Datatype type, fixed = MPI_INT;
    int data[8] = {0}, position = 1, two[] = {2}, three[] = {3};
    MPI_Aint len;
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FAILS(MPI_ERR_TYPE, MPI_Type_free(&fixed));
    FAILS(MPI_ERR_TYPE, MPI_Type_contiguous(1, MPI_DATATYPE_NULL, &type));
    FAILS(MPI_ERR_TYPE, MPI_Type_get_contents(MPI_INT, 0, 0, 0, NULL, NULL, NULL));
    FAILS(MPI_ERR_COUNT, MPI_Type_indexed(1, (int[]){-1}, two, MPI_INT, &type));
    FAILS(MPI_ERR_COUNT, MPI_Type_contiguous_c(LLONG_MAX / 3, MPI_INT, &type));
    FAILS(MPI_ERR_COUNT, MPI_Type_create_hvector(3, 1, LONG_MIN / 2, MPI_INT, &type));
    FAILS(MPI_ERR_COUNT, MPI_Type_create_resized(MPI_INT, LONG_MAX, 1, &type));
    FAILS(MPI_ERR_ARG, MPI_Type_create_subarray(1, three, two, two, MPI_ORDER_C, MPI_INT, &type));
    FAILS(MPI_ERR_ARG, MPI_Type_create_darray(2, 0, 1, three, (int[]){MPI_DISTRIBUTE_BLOCK}, two, three, MPI_ORDER_C,
                                              MPI_INT, &type));
    FAILS(MPI_ERR_ARG, MPI_Type_create_f90_real(99, 1, &type));
    FAILS(MPI_ERR_UNSUPPORTED_DATAREP, MPI_Pack_external_size("native", 1, MPI_INT, &len));
    MPI_Type_vector_c(2, 1, 2, MPI_INT, &type);
    FAILS(MPI_ERR_TYPE, MPI_Type_get_envelope(type, data, data, data, data));
    FAILS(MPI_ERR_TYPE, MPI_Send(data, 0, type, 0, 0, WORLD));
    MPI_Type_commit(&type);
    FAILS(MPI_ERR_BUFFER, MPI_Send(NULL, 1, type, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Send_c(data, LLONG_MAX / 9, type, 0, 0, WORLD));
    FAILS(MPI_ERR_TRUNCATE, MPI_Pack(data, 1, type, &data[4], 8, &position, WORLD));
    FAILS(MPI_ERR_TRUNCATE, MPI_Unpack(&data[4], 8, &position, data, 1, type, WORLD));
    CHECK(position == 1);
}
