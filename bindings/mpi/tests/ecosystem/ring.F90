! Uses what MPICH's Fortran library does for itself: special addresses, statuses, strings, attributes
! and callbacks. It is compiled once for each of Fortran's three ways to use MPI.

#ifdef F08
#define USE_MPI use mpi_f08
#define HANDLE(kind) type(kind)
#define SOURCE_OF(status) status%MPI_SOURCE
#else
#ifdef F90
#define USE_MPI use mpi
#else
#define USE_MPI include 'mpif.h'
#endif
#define HANDLE(kind) integer
#define SOURCE_OF(status) status(MPI_SOURCE)
#endif

program ring
    USE_MPI
    integer, parameter :: length = 100000
#ifdef F08
    type(MPI_Status) :: status
    procedure(MPI_User_function) :: keep_last
#else
    integer :: status(MPI_STATUS_SIZE)
    external :: keep_last
#endif
    HANDLE(MPI_Comm) :: comm, copy
    HANDLE(MPI_Datatype) :: row
    HANDLE(MPI_Op) :: op
    HANDLE(MPI_Request) :: requests(1)
    HANDLE(MPI_Win) :: window
    integer :: rank, ranks, left, right, total, count, key, error, i
    integer(MPI_ADDRESS_KIND) :: attribute, bytes, start = 0
    integer, volatile :: exposed
    double precision, save :: matrix(3, length), received(length)
    character(MPI_MAX_OBJECT_NAME) :: name
    logical :: found

    call MPI_Init(error)
    call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
    call MPI_Comm_rank(comm, rank, error)
    call MPI_Comm_size(comm, ranks, error)
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)

    matrix(1, :) = [(i + rank, i = 1, length)]
    call MPI_Type_vector(length, 1, 3, MPI_DOUBLE_PRECISION, row, error)
    call MPI_Type_commit(row, error)
    call MPI_Isend(matrix, 1, row, right, 7, comm, requests(1), error)
    call MPI_Recv(received, length, MPI_DOUBLE_PRECISION, MPI_ANY_SOURCE, 7, comm, status, error)
    call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE, error)
    call MPI_Get_count(status, MPI_DOUBLE_PRECISION, count, error)
    if (SOURCE_OF(status) /= left .or. count /= length) error stop 'the status'
    if (any(nint(received) /= [(i + left, i = 1, length)])) error stop 'the message'

    total = rank + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, error)
    if (total /= ranks * (ranks + 1) / 2) error stop 'the sum in place'
    call MPI_Allreduce(rank == 0, found, 1, MPI_LOGICAL, MPI_LOR, comm, error)
    if (.not. found) error stop 'the logical reduction'
    call MPI_Op_create(keep_last, .false., op, error)
    call MPI_Allreduce(rank, total, 1, MPI_INTEGER, op, comm, error)
    if (total /= ranks - 1) error stop 'the operation of our own'

    call MPI_Comm_set_name(comm, 'ring  ', error)
    call MPI_Comm_get_name(comm, name, count, error)
    if (name /= 'ring' .or. count /= 4) error stop 'the name'

    ! Fortran gets the value of a predefined attribute, where C gets its address.
    call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, attribute, found, error)
    if (.not. found .or. attribute < 32767 .or. attribute > huge(0)) error stop 'the largest tag'
    call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, key, start, error)
    attribute = 2_MPI_ADDRESS_KIND**40
    call MPI_Comm_set_attr(comm, key, attribute, error)
    call MPI_Comm_dup(comm, copy, error)
    call MPI_Comm_get_attr(copy, key, bytes, found, error)
    if (.not. found .or. bytes /= attribute) error stop 'the copied attribute'

    bytes = 4
    call MPI_Win_create(exposed, bytes, 4, MPI_INFO_NULL, comm, window, error)
    call MPI_Win_get_attr(window, MPI_WIN_SIZE, attribute, found, error)
    if (.not. found .or. attribute /= bytes) error stop 'the size of the window'
    call MPI_Win_fence(0, window, error)
    call MPI_Put(rank, 1, MPI_INTEGER, right, start, 1, MPI_INTEGER, window, error)
    call MPI_Win_fence(0, window, error)
    if (exposed /= left) error stop 'the put'
    call MPI_Win_free(window, error)

    call MPI_Finalize(error)
    print '(a, i0, a)', 'rank ', rank, ' is content'
end program

! The later rank's operand is the one that is overwritten, so there is nothing to do.
subroutine keep_last()
end subroutine
