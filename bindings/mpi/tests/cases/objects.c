/* Error handlers and codes, attributes, and info objects. */

#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

static int heard_count, heard_code;
static MPI_Comm heard_comm;

static void hear(MPI_Comm *comm, int *code, ...) {
    heard_count++, heard_comm = *comm, heard_code = *code;
}

static int says(int code, const char *words) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    return MPI_Error_string(code, text, &len) == MPI_SUCCESS && len == (int)strlen(text) && strstr(text, words);
}

CASE(a_code_has_the_call_and_the_cause_while_it_is_recent, 1) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int first = MPI_Send(NULL, 0, MPI_INT, 7, 0, WORLD), code = first;
    CHECK(says(first, "MPI_ERR_RANK: MPI_Send failed: there is no rank 7"));
    for (int i = 0; i < 1000; i++) {
        code = MPI_Send(NULL, -1, MPI_INT, 0, 0, WORLD);
        CHECK(code > 0 && code < MPI_ERR_LASTCODE && class_of(code) == MPI_ERR_COUNT);
    }
    CHECK(says(code, "is -1") && class_of(first) == MPI_ERR_RANK && says(first, "a rank is not valid"));
    FAILS(MPI_ERR_ARG, MPI_Error_class(-5, &code));
}

CASE(a_failed_request_has_its_cause_in_its_status, 1) {
    int two[2] = {0}, one;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Irecv(&one, 1, MPI_INT, 0, 0, WORLD, &requests[0]);
    MPI_Isend(two, 2, MPI_INT, 0, 0, WORLD, &requests[1]);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS);
    CHECK(class_of(statuses[0].MPI_ERROR) == MPI_ERR_TRUNCATE && says(statuses[0].MPI_ERROR, "8 bytes"));
}

CASE(an_error_with_no_object_goes_to_self_if_that_was_set_and_else_to_the_world, 1) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(hear, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    FAILS(MPI_ERR_COMM, MPI_Comm_size(MPI_COMM_NULL, &size));
    CHECK(heard_count == 1 && heard_comm == WORLD && class_of(heard_code) == MPI_ERR_COMM);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    MPI_Errhandler_free(&handler);
    FAILS(MPI_ERR_INFO, MPI_Info_get_nkeys(MPI_INFO_NULL, &size));
    CHECK(heard_count == 2 && heard_comm == MPI_COMM_SELF && handler == MPI_ERRHANDLER_NULL);

    CHECK(MPI_Comm_call_errhandler(WORLD, MPI_ERR_TAG) == MPI_SUCCESS && heard_code == MPI_ERR_TAG);
    MPI_Comm_get_errhandler(WORLD, &handler);
    FAILS(MPI_ERR_ARG, MPI_File_set_errhandler(MPI_FILE_NULL, handler));
    CHECK(MPI_Errhandler_free(&handler) == MPI_SUCCESS);
}

CASE(a_program_adds_and_removes_classes_codes_and_strings, 1) {
    int class, code, *last, flag;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "the mesh is torn");
    MPI_Comm_get_attr(WORLD, MPI_LASTUSEDCODE, &last, &flag);
    CHECK(class > MPI_ERR_LASTCODE && *last >= class && class_of(code) == class && says(code, "the mesh is torn"));
    FAILS(MPI_ERR_ARG, MPI_Add_error_string(MPI_ERR_TAG, "no"));
    FAILS(MPI_ERR_ARG, MPI_Add_error_code(code, &flag));
    FAILS(MPI_ERR_OTHER, MPI_Remove_error_class(class));
    CHECK(!MPI_Remove_error_string(code) && !MPI_Remove_error_code(code) && !MPI_Remove_error_class(class));
    CHECK(*last == MPI_ERR_LASTCODE);
}

/* A process that has this variable makes one mistake, as a job of its own, and never gets to `main`. */
__attribute__((constructor)) static void make_a_mistake(void) {
    const char *when = getenv("MISTAKE");
    if (!when) return;
    if (strcmp(when, "before") != 0) MPI_Init(NULL, NULL);
    if (strcmp(when, "after") == 0) MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Finalize();
    MPI_Send(NULL, 0, MPI_INT, 7, 0, WORLD);
    exit(0);
}

static int is_fatal(const char *when, int class, const char *expected) {
    char command[200], line[200] = "";
    sprintf(command, "env -i LD_LIBRARY_PATH=\"$LD_LIBRARY_PATH\" BYWAY_BTL=sm MISTAKE=%s /proc/%d/exe 2>&1", when, getpid());
    FILE *output = popen(command, "r");
    int is_said = 0;
    while (fgets(line, sizeof line, output)) is_said |= strcmp(line, expected) == 0;
    int status = pclose(output);
    return is_said && WEXITSTATUS(status) == class;
}

CASE(a_fatal_error_names_the_call_the_rank_and_the_cause, 1) {
    CHECK(is_fatal("before", MPI_ERR_OTHER, "byway: MPI_Send failed: MPI_Init has not been called\n"));
    CHECK(is_fatal("during", MPI_ERR_RANK, "byway: MPI_Send failed at rank 0: there is no rank 7 in a communicator of 1\n"));
    CHECK(is_fatal("after", MPI_ERR_OTHER, "byway: MPI_Send failed: MPI_Finalize has been called\n"));
}

static char deletions[8];
static int verdict;

static int note_deletion(MPI_Comm comm, int keyval, void *value, void *state) {
    int flag;
    void *found;
    CHECK(MPI_Comm_get_attr(comm, keyval, &found, &flag) == MPI_SUCCESS && flag && found == value && state == deletions);
    if (verdict == MPI_SUCCESS) strcat(deletions, value);
    return verdict;
}

CASE(attributes_are_copied_replaced_and_deleted_by_their_keys_functions, 1) {
    int copied, uncopied, other, flag;
    char *value;
    MPI_Comm first, second;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, note_deletion, &copied, deletions);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note_deletion, &uncopied, deletions);
    MPI_Type_create_keyval(MPI_TYPE_DUP_FN, MPI_TYPE_NULL_DELETE_FN, &other, NULL);
    MPI_Comm_dup(WORLD, &first);
    MPI_Comm_set_attr(first, copied, "a");
    MPI_Comm_set_attr(first, copied, "b");
    MPI_Comm_set_attr(first, uncopied, "c");
    MPI_Comm_dup(first, &second);
    CHECK(!MPI_Comm_get_attr(second, uncopied, &value, &flag) && !flag);
    CHECK(!MPI_Comm_get_attr(second, copied, &value, &flag) && flag && *value == 'b');
    FAILS(MPI_ERR_KEYVAL, MPI_Comm_set_attr(first, other, NULL));
    FAILS(MPI_ERR_KEYVAL, MPI_Comm_set_attr(first, MPI_TAG_UB, NULL));
    FAILS(MPI_ERR_KEYVAL, MPI_Comm_get_attr(first, MPI_KEYVAL_INVALID, &value, &flag));
    verdict = MPI_ERR_PORT;
    CHECK(MPI_Comm_delete_attr(second, copied) == MPI_ERR_PORT);
    verdict = MPI_SUCCESS;
    CHECK(!MPI_Comm_free_keyval(&(int){copied}) && !MPI_Comm_free_keyval(&copied));
    MPI_Comm_free(&first);
    MPI_Comm_free(&second);
    CHECK(copied == MPI_KEYVAL_INVALID && strcmp(deletions, "acbb") == 0);
}

CASE(every_communicator_has_the_predefined_attributes, 2) {
    int *value, flag;
    CHECK(!MPI_Comm_get_attr(MPI_COMM_SELF, MPI_TAG_UB, &value, &flag) && flag && *value == INT32_MAX);
    CHECK(!MPI_Comm_get_attr(WORLD, MPI_UNIVERSE_SIZE, &value, &flag) && flag && *value == 2);
    CHECK(!MPI_Comm_get_attr(WORLD, MPI_IO, &value, &flag) && flag && *value == MPI_ANY_SOURCE);
}

CASE(finalize_deletes_attributes_first_and_info_objects_outlast_it, 2) {
    int keyvals[2], count;
    MPI_Info info;
    for (int i = 0; i < 2; i++) MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note_deletion, &keyvals[i], deletions);
    MPI_Comm_set_attr(MPI_COMM_SELF, keyvals[0], "a");
    MPI_Comm_set_attr(MPI_COMM_SELF, keyvals[1], "b");
    MPI_Comm_set_attr(WORLD, keyvals[0], "c");
    MPI_Info_create(&info);
    MPI_Finalize();
    CHECK(strcmp(deletions, "bac") == 0);
    CHECK(!MPI_Info_set(info, "k", "v") && !MPI_Info_get_nkeys(info, &count) && count == 1 && !MPI_Info_free(&info));
    exit(0);
}

CASE(an_info_object_keeps_its_keys_in_order_and_cuts_values_to_fit, 2) {
    char text[MPI_MAX_INFO_VAL + 2] = "";
    int len = 3, flag;
    MPI_Info info, copy;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Info_create(&info);
    MPI_Info_set(info, "z", "old");
    MPI_Info_set(info, "a", "");
    MPI_Info_set(info, "z", "value");
    MPI_Info_dup(info, &copy);
    MPI_Info_delete(info, "z");
    CHECK(!MPI_Info_get_nthkey(copy, 0, text) && strcmp(text, "z") == 0);
    CHECK(!MPI_Info_get_string(copy, "z", &len, text, &flag) && flag && len == 6 && strcmp(text, "va") == 0);
    CHECK(!MPI_Info_get(copy, "z", 3, text, &flag) && strcmp(text, "val") == 0);
    CHECK(!MPI_Info_get_valuelen(info, "z", &len, &flag) && !flag && len == 6);
    CHECK(!MPI_Info_get(MPI_INFO_ENV, "maxprocs", 9, text, &flag) && flag && strcmp(text, "2") == 0);
    FAILS(MPI_ERR_INFO_NOKEY, MPI_Info_delete(info, "z"));
    FAILS(MPI_ERR_ARG, MPI_Info_get_nthkey(info, -1, text));
    memset(text, 'x', sizeof text - 1);
    FAILS(MPI_ERR_INFO_KEY, MPI_Info_set(info, text, "v"));
    FAILS(MPI_ERR_INFO_VALUE, MPI_Info_set(info, "k", text));
    copy = MPI_INFO_ENV;
    FAILS(MPI_ERR_INFO, MPI_Info_free(&copy));
}

CASE(handles_survive_being_integers_and_the_interface_describes_itself, 1) {
    int truth, falsehood, flag;
    char text[8];
    MPI_Info info;
    MPI_Abi_get_fortran_info(&info);
    CHECK(MPI_Info_fromint(MPI_Info_toint(info)) == info && MPI_Comm_fromint(MPI_Comm_toint(WORLD)) == WORLD);
    CHECK(!MPI_Info_get(info, "mpi_double_precision_size", 7, text, &flag) && flag && strcmp(text, "8") == 0);
    CHECK(!MPI_Abi_get_fortran_booleans(4, &truth, &falsehood, &flag) && flag && truth == 1 && falsehood == 0);
}

#ifndef MPI_ABI
/* These do what MPICH's Fortran and C++ libraries do. */
enum { AS_INTEGER = 1 };

static int copy_proxy(void *function, int comm, int keyval, void *state, int form, void *value, void **copy, int *flag) {
    CHECK(function == MPIR_Dup_fn && comm == WORLD && keyval && state == &verdict && form == AS_INTEGER);
    *copy = (char *)value + 1, *flag = 1;
    return MPI_SUCCESS;
}

static int delete_proxy(void *function, int comm, int keyval, int form, void *value, void *state) {
    CHECK(function == note_deletion && comm && keyval && form == AS_INTEGER && state == &verdict);
    heard_code = (intptr_t)value;
    return MPI_SUCCESS;
}

CASE(an_attribute_from_fortran_is_an_integer_whose_address_c_gets, 1) {
    int keyval, flag;
    MPI_Aint integer, *address;
    MPI_Comm copy;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, note_deletion, &keyval, &verdict);
    MPII_Keyval_set_proxy(keyval, copy_proxy, delete_proxy);
    MPII_Comm_set_attr(WORLD, keyval, (void *)41, AS_INTEGER);
    MPI_Comm_dup(WORLD, &copy);
    CHECK(!MPII_Comm_get_attr(copy, keyval, &integer, &flag, AS_INTEGER) && flag && integer == 42);
    CHECK(!MPI_Comm_get_attr(copy, keyval, &address, &flag) && flag && *address == 42);
    CHECK(!MPII_Comm_get_attr(copy, MPI_HOST + 1, &integer, &flag, AS_INTEGER) && flag && integer == MPI_PROC_NULL);
    CHECK(!MPI_Comm_free(&copy) && heard_code == 42);
}

static void combine_proxy(int *in, int *inout, int len, MPI_Datatype datatype, void *function) {
    CHECK(len == 1 && datatype == MPI_INT && function == hear);
    *inout *= *in;
}

static void errhandler_proxy(int kind, MPI_Comm *comm, int *code, void *function) {
    CHECK(kind == 0 && *comm == WORLD && function == hear);
    heard_code = -*code;
}

CASE(reductions_and_error_handlers_from_cxx_are_called_through_its_library, 1) {
    int product = 6;
    MPI_Op op;
    MPI_Errhandler handler;
    MPI_Op_create((void *)hear, 1, &op);
    MPII_Op_set_cxx(op, combine_proxy);
    MPI_Reduce_local(&(int){7}, &product, 1, MPI_INT, op);
    MPI_Comm_create_errhandler(hear, &handler);
    MPII_Errhandler_set_cxx(handler, errhandler_proxy);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Comm_call_errhandler(WORLD, MPI_ERR_TAG);
    CHECK(product == 42 && heard_code == -MPI_ERR_TAG && heard_count == 0);
}

static void combine_with(int *in, int *inout, MPI_Count len, MPI_Datatype datatype, int *state) {
    *inout += len == 1 && datatype == MPI_INT ? *in * *state : 0;
}

static void hear_with(MPI_File file, int code, int *state) { *state = file == MPI_FILE_NULL ? class_of(code) : -1; }
static void destroy(int *state) { *state = 0; }

CASE(reductions_and_error_handlers_from_fortran_have_a_state_that_ends_with_them, 1) {
    int sum = 1, state = 10;
    MPI_Op op;
    MPI_Errhandler handler;
    MPIX_Op_create_x(combine_with, destroy, 1, &state, &op);
    MPI_Reduce_local(&(int){7}, &sum, 1, MPI_INT, op);
    CHECK(sum == 71 && !MPI_Op_free(&op) && state == 0);
    MPIX_File_create_errhandler_x(hear_with, destroy, &state, &handler);
    MPI_File_set_errhandler(MPI_FILE_NULL, handler);
    MPI_Errhandler_free(&handler);
    CHECK(MPI_File_delete("absent", MPI_INFO_NULL) && state == MPI_ERR_NO_SUCH_FILE);
    CHECK(!MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN) && state == 0);
}

static void query(int *calls, MPI_Fint *status, int *code) { *calls += 1, status[MPI_F_TAG] = 9, *code = 0; }
static void cancel(int *calls, int *is_complete, int *code) { *calls += *is_complete ? 0 : 10, *code = 0; }
static void release(int *calls, int *code) { *calls += 100, *code = MPI_ERR_PORT; }

CASE(a_generalized_request_from_fortran_has_subroutines, 1) {
    int calls = 0;
    MPI_Request request;
    MPI_Status status;
    MPI_Fint words[MPI_F_STATUS_SIZE];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Grequest_start((void *)query, (void *)release, (void *)cancel, &calls, &request);
    MPII_Grequest_set_lang_f77(request);
    MPI_Cancel(&request);
    MPI_Grequest_complete(request);
    CHECK(MPI_Wait(&request, &status) == MPI_ERR_PORT && calls == 111);
    CHECK(!MPI_Status_c2f(&status, words) && words[MPI_F_TAG] == 9);
    FAILS(MPI_ERR_ARG, MPI_Status_c2f(MPI_STATUS_IGNORE, words));
}
#endif
