/* Collectives that combine data, and the ways of combining. */

#include <complex.h>
#include <math.h>
#include <stdbool.h>

#include "forms.h"

CASE(each_reduction_works_with_two_buffers_or_one, 3) {
    MPI_Datatype spaced = spaced_int();
    int counts[] = {1, 0, 2}, r = rank + 1;
    EACH_FORM {
        int own[] = {r, 10 * r, 100 * r}, got[3] = {0};
        CALL(Reduce, reduce, own, rank == 2 ? got : NULL, 2, spaced, MPI_SUM, 2, WORLD);
        if (rank == 2) HOLDS(got, 6, 0, 600);
        CALL(Allreduce, allreduce, own, got, 3, MPI_INT, MPI_MAX, WORLD);
        HOLDS(got, 3, 30, 300);
        CALL(Scan, scan, own, got, 1, MPI_INT, MPI_PROD, WORLD);
        HOLDS(got, (int[]){1, 2, 6}[rank]);
        CALL(Exscan, exscan, own, rank ? got : NULL, 1, MPI_INT, MPI_SUM, WORLD);
        HOLDS(got, (int[]){1, 1, 3}[rank]);
        CALL(Reduce_scatter_block, reduce_scatter_block, own, got, 1, MPI_INT, MPI_SUM, WORLD);
        HOLDS(got, (int[]){6, 60, 600}[rank]);
        HOLDS(own, r, 10 * r, 100 * r);
        IN_PLACE(Reduce_scatter, reduce_scatter, MPI_IN_PLACE, own, counts, MPI_INT, MPI_SUM, WORLD);
        if (rank == 0) HOLDS(own, 6); else if (rank == 2) HOLDS(own, 60, 600);
        IN_PLACE(Allreduce, allreduce, MPI_IN_PLACE, got, 1, MPI_INT, MPI_SUM, WORLD);
        HOLDS(got, 666);
    }
}

/* Two of a type are combined by MPI_Reduce_local and by an allreduce of two ranks. */
#define GIVES(T, type, op, left, right, result)                                                               \
    do {                                                                                                      \
        T in[] = {left, left}, inout[] = {right, right}, all[2];                                              \
        MPI_Allreduce(rank ? inout : in, all, 2, type, op, WORLD);                                            \
        MPI_Reduce_local(in, inout, 2, type, op);                                                             \
        CHECK(all[0] == (result) && all[1] == (result) && inout[0] == (result) && inout[1] == (result));      \
    } while (0)
#define LOCATES(V, Index, type)                                                                               \
    do {                                                                                                      \
        struct { V value; Index index; } own[] = {{rank ? -2 : 3, rank}, {5, 9 - rank}}, least[2], most[2];   \
        MPI_Allreduce(own, least, 2, type, MPI_MINLOC, WORLD);                                                \
        MPI_Allreduce(own, most, 2, type, MPI_MAXLOC, WORLD);                                                 \
        CHECK(least[0].value == -2 && least[0].index == 1 && least[1].value == 5 && least[1].index == 8);     \
        CHECK(most[0].value == 3 && most[0].index == 0 && most[1].value == 5 && most[1].index == 8);          \
    } while (0)

CASE(predefined_reductions_take_every_class_of_type, 2) {
    GIVES(signed char, MPI_SIGNED_CHAR, MPI_MIN, -1, 1, -1);
    GIVES(unsigned short, MPI_UNSIGNED_SHORT, MPI_MAX, 65535, 1, 65535);
    GIVES(long, MPI_LONG, MPI_PROD, -3, 5, -15);
    GIVES(unsigned char, MPI_BYTE, MPI_BXOR, 6, 3, 5);
    GIVES(int, MPI_INT, MPI_LAND, 2, 4, 1);
    GIVES(int, MPI_LOGICAL, MPI_LOR, 0, 1, 1);
    GIVES(long, MPI_LONG, MPI_LXOR, 1L << 40, 4, 0);
    GIVES(bool, MPI_C_BOOL, MPI_LXOR, true, false, true);
    GIVES(__int128, MPI_INTEGER16, MPI_PROD, -(1L << 62), 8, -((__int128)1 << 65));
    GIVES(long double, MPI_LONG_DOUBLE, MPI_SUM, 1, 0x1p-62L, 1 + 0x1p-62L);
    GIVES(long double, MPI_LONG_DOUBLE, MPI_MIN, -INFINITY, -2, -INFINITY);
    GIVES(long double, MPI_LONG_DOUBLE, MPI_MAX, -3, -2, -2);
    GIVES(_Float128, MPI_REAL16, MPI_SUM, 1, 0x1p-100, 1 + (_Float128)0x1p-100);
    GIVES(_Float128, MPI_REAL16, MPI_PROD, -1.5, 3, -4.5);
    GIVES(float complex, MPI_C_FLOAT_COMPLEX, MPI_SUM, 1 + 2 * I, 3 + 4 * I, 4 + 6 * I);
    GIVES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, 1 + 2 * I, 3 + 4 * I, -5 + 10 * I);
    GIVES(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, MPI_PROD, 1 + 2 * I, 3 + 4 * I, -5 + 10 * I);
    LOCATES(short, int, MPI_SHORT_INT);
    LOCATES(double, int, MPI_DOUBLE_INT);
    LOCATES(long double, int, MPI_LONG_DOUBLE_INT);
    LOCATES(double, double, MPI_2DOUBLE_PRECISION);
}

CASE(a_reduction_that_makes_no_sense_for_a_type_is_refused, 2) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Datatype mixed;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE}, &mixed);
    MPI_Type_commit(&mixed);
    MPI_Datatype types[] = {MPI_DOUBLE, MPI_C_DOUBLE_COMPLEX, MPI_C_BOOL, MPI_INT, MPI_2INT, MPI_INT, mixed};
    MPI_Op ops[] = {MPI_BAND, MPI_MAX, MPI_SUM, MPI_MINLOC, MPI_SUM, MPI_REPLACE, MPI_SUM}, sum = MPI_SUM;
    double in[2] = {0}, out[2];
    for (int i = 0; i < LENGTH(ops); i++) FAILS(MPI_ERR_OP, MPI_Allreduce(in, out, 1, types[i], ops[i], WORLD));
    FAILS(MPI_ERR_OP, MPI_Op_free(&sum));
    FAILS(MPI_ERR_ARG, MPI_Op_create(NULL, 1, &sum));
}

typedef struct {
    char untouched;
    short digits;
    double number;
} Numeral;

/* Writes the left number's digits before the right one's. It uses MPI, as it may. */
static void append(void *in, void *inout, int *count, MPI_Datatype *type) {
    int bytes, is_pending;
    MPI_Type_size(*type, &bytes);
    MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &is_pending, MPI_STATUS_IGNORE);
    CHECK(bytes == 10 && (uintptr_t)inout % _Alignof(Numeral) == 0);
    for (Numeral *left = in, *right = inout; (*count)-- > 0; left++, right++)
        *right = (Numeral){'?', left->digits + right->digits, left->number * pow(10, right->digits) + right->number};
}

CASE(a_function_of_the_programs_combines_structs_in_order_and_outlives_its_handle, 3) {
    enum { COUNT = 60000 };
    static Numeral own[COUNT], got[COUNT];
    MPI_Datatype fields, numeral;
    MPI_Op op;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){2, 8}, (MPI_Datatype[]){MPI_SHORT, MPI_DOUBLE}, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(Numeral), &numeral);
    MPI_Type_commit(&numeral);
    MPI_Op_create(append, 0, &op);
    int is_commutative;
    MPI_Op_commutative(op, &is_commutative);
    CHECK(!is_commutative);
    for (int i = 0; i < COUNT; i++) own[i] = (Numeral){0, 1, rank + 1};
    EACH_FORM {
        CALL(Scan, scan, own, got, 2, numeral, op, WORLD);
        CHECK(got[1].number == (int[]){1, 12, 123}[rank]);
        CALL(Reduce, reduce, own, got, 1, numeral, op, 1, WORLD);
        CHECK(rank != 1 || got[0].number == 123);
    }
    MPI_Iallreduce(own, got, COUNT, numeral, op, WORLD, &request);
    MPI_Op_free(&op);
    MPI_Type_free(&numeral);
    /* Rank 0 does its share while it waits for something else. */
    if (rank == 0) MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 1, WORLD);
    for (int i = 0; i < COUNT; i++) CHECK(got[i].number == 123 && got[i].digits == 3 && !got[i].untouched);
}

CASE(each_group_of_an_intercommunicator_gets_the_others_result, 5) {
    MPI_Comm inter = two_against_three();
    MPI_Comm_set_errhandler(inter, MPI_ERRORS_RETURN);
    int is_low = rank < 2, sum = is_low ? 9 : 1, own[] = {rank, 10 * rank, 100 * rank};
    int root = rank == 1 ? MPI_ROOT : rank == 0 ? MPI_PROC_NULL : 1;
    EACH_FORM {
        int got[3] = {0};
        FAILS(MPI_ERR_COMM, CALL(Scan, scan, own, got, 1, MPI_INT, MPI_SUM, inter));
        FAILS(MPI_ERR_BUFFER, CALL(Allreduce, allreduce, MPI_IN_PLACE, got, 1, MPI_INT, MPI_SUM, inter));
        CALL(Reduce, reduce, own, got, 2, MPI_INT, MPI_SUM, root, inter);
        if (rank == 1) HOLDS(got, 9, 90);
        CALL(Allreduce, allreduce, own, got, 3, MPI_INT, MPI_SUM, inter);
        HOLDS(got, sum, 10 * sum, 100 * sum);
        CALL(Reduce_scatter, reduce_scatter, own, got, is_low ? (int[]){1, 2} : (int[]){1, 1, 1},
             MPI_INT, MPI_SUM, inter);
        HOLDS(got, (int[]){9, 90, 1, 10, 100}[rank]);
    }
}
