/* Files. Each case has a file of its own name, in the folder where the cases run. */

#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rig.h"

#define IGNORED MPI_STATUS_IGNORE
enum { SCRATCH = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_DELETE_ON_CLOSE };

static MPI_File opened(const char *name, int mode) {
    MPI_File file;
    CHECK(MPI_File_open(WORLD, name, mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    return file;
}

/* `len` ints, and then a gap up to `stride` of them. */
static MPI_Datatype spaced(int len, int stride) {
    MPI_Datatype block, type;
    MPI_Type_contiguous(len, MPI_INT, &block);
    MPI_Type_create_resized(block, 0, stride * sizeof(int), &type);
    MPI_Type_commit(&type);
    return type;
}

static int count_of(MPI_Status *status) {
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    return count;
}

static MPI_Offset asked(int ask(MPI_File, MPI_Offset *), MPI_File file) {
    MPI_Offset answer;
    ask(file, &answer);
    return answer;
}

CASE(views_interleave_ranks_whose_buffers_have_gaps_too, 2) {
    /* The longer blocks are read one by one, and together they are more than is staged at a time. */
    int lens[] = {3, 5000}, counts[] = {3000, 1100000};
    MPI_File file = opened(__func__, SCRATCH);
    for (int i = 0; i < 2; i++) {
        int len = lens[i], count = counts[i], *numbers = calloc(2 * count, sizeof(int)), wrong = 0;
        MPI_Datatype filetype = spaced(len, 2 * len), gapped = spaced(1, 2);
        MPI_Status status;
        for (int j = 0; j < count; j++) numbers[2 * j] = j / len * 2 * len + rank * len + j % len;
        MPI_File_set_view(file, rank * len * sizeof(int), MPI_INT, filetype, "native", MPI_INFO_NULL);
        MPI_Type_free(&filetype);
        MPI_File_write_all(file, numbers, count, gapped, &status);
        CHECK(count_of(&status) == count && asked(MPI_File_get_position, file) == count);
        MPI_File_read_at(file, 1, numbers + 3, count - 1, gapped, IGNORED);
        for (int j = 1; j < count; j++) wrong += numbers[2 * j] != numbers[2 * j + 1];
        MPI_File_set_view(file, 0, MPI_INT, MPI_INT, " Native", MPI_INFO_NULL);
        MPI_File_read(file, numbers, 2 * count, MPI_INT, IGNORED);
        for (int j = 0; j < 2 * count; j++) wrong += numbers[j] != j;
        CHECK(wrong == 0);
        free(numbers);
    }
    MPI_File_close(&file);
    CHECK(file == MPI_FILE_NULL && access(__func__, F_OK) != 0);
}

CASE(a_read_stops_at_the_end_of_the_file_and_so_does_a_seek, 1) {
    int numbers[] = {0, 1, 2, 3, 4, 5, 6}, got[8] = {[5] = -1};
    MPI_Offset offset;
    MPI_Status status;
    MPI_Datatype etype, filetype;
    char representation[MPI_MAX_DATAREP_STRING];
    MPI_File file = opened(__func__, SCRATCH);
    MPI_File_write(file, numbers, 7, MPI_INT, IGNORED);
    MPI_File_set_view(file, 0, MPI_INT, spaced(2, 3), "native", MPI_INFO_NULL);
    MPI_File_read(file, got, 8, MPI_INT, &status);
    CHECK(count_of(&status) == 5 && memcmp(got, (int[]){0, 1, 3, 4, 6, -1}, 24) == 0);
    CHECK(asked(MPI_File_get_position, file) == 5);
    MPI_File_seek(file, -2, MPI_SEEK_END);
    CHECK(asked(MPI_File_get_position, file) == 3);
    MPI_File_get_byte_offset(file, (1LL << 40) + 1, &offset);
    CHECK(offset == (6LL << 40) + 4);
    MPI_File_read_at(file, 1LL << 40, got, 1, MPI_INT, &status);
    CHECK(count_of(&status) == 0);
    MPI_File_get_view(file, &offset, &etype, &filetype, representation);
    CHECK(offset == 0 && etype == MPI_INT && !MPI_Type_free(&filetype) && strcmp(representation, "native") == 0);
    MPI_File_close(&file);
}

CASE(the_shared_pointer_gives_each_access_a_place_of_its_own, 3) {
    int mine[] = {rank, rank}, got[63], sum = 0;
    MPI_Request request;
    MPI_Status status;
    MPI_File file = opened(__func__, SCRATCH);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_write_ordered_begin(file, mine, rank, MPI_INT);
    MPI_File_write_ordered_end(file, mine, &status);
    CHECK(count_of(&status) == rank);
    for (int i = 0; i < 20; i++) {
        MPI_File_iwrite_shared(file, &(int){1 << 8 * rank}, 1, MPI_INT, &request);
        MPI_Wait(&request, IGNORED);
    }
    MPI_File_seek_shared(file, -1, MPI_SEEK_CUR);
    CHECK(asked(MPI_File_get_position_shared, file) == 62);
    MPI_File_read(file, got, 63, MPI_INT, IGNORED);
    for (int i = 3; i < 63; i++) sum += got[i];
    CHECK(got[0] == 1 && got[1] == 2 && got[2] == 2 && sum == 20 * 0x10101);
    MPI_File_close(&file);
}

CASE(an_atomic_access_never_sees_part_of_another, 2) {
    int numbers[64], torn = 0;
    MPI_File file = opened(__func__, SCRATCH);
    MPI_File_set_size(file, sizeof numbers * 2048);
    MPI_File_set_view(file, 0, MPI_INT, spaced(1, 2048), "native", MPI_INFO_NULL);
    MPI_File_set_atomicity(file, 1);
    for (int round = 0; round < 200; round++) {
        for (int i = 0; i < 64; i++) numbers[i] = 2 * round + rank;
        MPI_File_write_at(file, 0, numbers, 64, MPI_INT, IGNORED);
        MPI_File_read_at(file, 0, numbers, 64, MPI_INT, IGNORED);
        torn += memcmp(numbers, numbers + 1, 63 * sizeof(int)) != 0;
    }
    CHECK(torn == 0);
    MPI_File_close(&file);
}

CASE(a_file_can_be_sized_appended_to_and_written_in_external32, 2) {
    unsigned char bytes[4];
    int number = 0x01020304, back[2] = {0, -1};
    MPI_File file = opened("ufs:appended", MPI_MODE_WRONLY | MPI_MODE_CREATE);
    MPI_File_preallocate(file, 100);
    MPI_File_set_size(file, 12);
    MPI_File_preallocate(file, 0);
    MPI_File_close(&file);
    file = opened("appended", MPI_MODE_RDWR | MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE);
    CHECK(asked(MPI_File_get_position, file) == 12 && asked(MPI_File_get_position_shared, file) == 12);
    MPI_File_set_view(file, 12, MPI_INT, MPI_INT, "external32", MPI_INFO_NULL);
    MPI_File_write_ordered(file, &number, 1, MPI_INT, IGNORED);
    MPI_File_sync(file);
    MPI_File_read_at(file, 1, back, 2, MPI_INT, IGNORED);
    MPI_File_set_view(file, 16, MPI_BYTE, MPI_BYTE, "internal", MPI_INFO_NULL);
    MPI_File_read(file, bytes, 4, MPI_BYTE, IGNORED);
    CHECK(back[0] == number && back[1] == -1 && memcmp(bytes, "\1\2\3\4", 4) == 0 && asked(MPI_File_get_size, file) == 20);
    MPI_File_close(&file);
}

CASE(an_open_that_fails_at_one_rank_fails_at_all_with_its_cause, 2) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_File file, held = opened(__func__, SCRATCH);
    int code = MPI_File_open(WORLD, rank ? "absent" : __func__, MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    MPI_Error_string(code, text, &len);
    CHECK(class_of(code) == MPI_ERR_NO_SUCH_FILE && strstr(text, "/absent: No such file") && file == MPI_FILE_NULL);
    FAILS(MPI_ERR_FILE_EXISTS, MPI_File_open(WORLD, __func__, SCRATCH, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_AMODE, MPI_File_open(WORLD, __func__, MPI_MODE_RDONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_NOT_SAME, MPI_File_open(WORLD, __func__, rank ? MPI_MODE_RDWR : SCRATCH, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_BAD_FILE, MPI_File_open(WORLD, ".", MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    FAILS(MPI_ERR_NO_SUCH_FILE, MPI_File_delete("absent", MPI_INFO_NULL));
    FAILS(MPI_ERR_FILE, MPI_File_close(&file));
    MPI_File_close(&held);
}

CASE(bad_views_and_accesses_are_refused_and_move_no_pointer, 2) {
    int numbers[2] = {0};
    MPI_Datatype backwards;
    MPI_File file = opened(__func__, SCRATCH), reader = opened(__func__, MPI_MODE_RDONLY);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    MPI_File_set_errhandler(reader, MPI_ERRORS_RETURN);
    MPI_Type_indexed(2, (int[]){1, 1}, (int[]){2, 0}, MPI_INT, &backwards);
    MPI_Type_commit(&backwards);
    FAILS(MPI_ERR_IO, MPI_File_set_view(file, 0, MPI_INT, rank ? backwards : MPI_INT, "native", MPI_INFO_NULL));
    FAILS(MPI_ERR_UNSUPPORTED_DATAREP, MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "xdr", MPI_INFO_NULL));
    FAILS(MPI_ERR_UNSUPPORTED_DATAREP, MPI_File_set_view(file, 0, MPI_LONG, MPI_LONG, "external32", MPI_INFO_NULL));
    FAILS(MPI_ERR_ARG, MPI_File_set_view(file, -8, MPI_INT, MPI_INT, "native", MPI_INFO_NULL));
    MPI_File_set_view(file, 8, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    FAILS(MPI_ERR_IO, MPI_File_write(file, numbers, 3, MPI_BYTE, IGNORED));
    FAILS(MPI_ERR_BUFFER, MPI_File_write_ordered(file, rank ? NULL : numbers, 1, MPI_INT, IGNORED));
    FAILS(MPI_ERR_ARG, MPI_File_read_at(file, -1, numbers, 1, MPI_INT, IGNORED));
    FAILS(MPI_ERR_ARG, MPI_File_read_at(file, INT64_MAX / 4 - 1, numbers, 1, MPI_INT, IGNORED));
    FAILS(MPI_ERR_ARG, MPI_File_seek(file, -1, MPI_SEEK_CUR));
    FAILS(MPI_ERR_NOT_SAME, MPI_File_set_size(file, rank));
    FAILS(MPI_ERR_IO, MPI_File_read_all_end(file, numbers, IGNORED));
    FAILS(MPI_ERR_READ_ONLY, MPI_File_write(reader, numbers, 1, MPI_INT, IGNORED));
    CHECK(asked(MPI_File_get_position, file) == 0 && asked(MPI_File_get_position_shared, file) == 0);
    MPI_File_close(&reader);
    MPI_File_close(&file);
}

CASE(a_write_that_only_partly_fits_is_an_error, 1) {
    static char bytes[8192];
    MPI_File file = opened(__func__, SCRATCH);
    struct rlimit usual;
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, usual.rlim_max});
    int code = MPI_File_write(file, bytes, sizeof bytes, MPI_BYTE, IGNORED);
    setrlimit(RLIMIT_FSIZE, &usual);
    CHECK(class_of(code) == MPI_ERR_IO && asked(MPI_File_get_size, file) == 4096);
    MPI_File_close(&file);
}
