/* The Message Passing Interface, as Byway provides it.
 *
 * This describes MPICH's binary interface, for `libmpi.so.12`. With `-DMPI_ABI` it describes that of the MPI 5
 * standard, for `libmpi_abi.so.1`. The standard says what each call does. */

#ifndef BYWAY_MPI_H
#define BYWAY_MPI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef MPI_ABI
#define BYWAY_ABI(mpich, standard) (standard)
#define BYWAY_HANDLE(name) typedef struct MPI_ABI_##name *MPI_##name

typedef intptr_t MPI_Aint;
typedef int64_t MPI_Offset;
typedef int64_t MPI_Count;
typedef struct MPI_ABI_File *MPI_File;

typedef struct {
    int MPI_SOURCE, MPI_TAG, MPI_ERROR;
    int MPI_internal[5];
} MPI_Status;

#define BYWAY_DUPLICATE 1
#else
#define BYWAY_ABI(mpich, standard) (mpich)
#define BYWAY_HANDLE(name) typedef int MPI_##name

typedef long MPI_Aint;
typedef long long MPI_Offset;
typedef long long MPI_Count;
typedef int MPI_Fint;
typedef struct ADIOI_FileD *MPI_File;

typedef struct MPI_Status {
    int count_lo, count_hi_and_cancelled;
    int MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_Status;

typedef struct {
    MPI_Fint count_lo, count_hi_and_cancelled;
    MPI_Fint MPI_SOURCE, MPI_TAG, MPI_ERROR;
} MPI_F08_status;

extern int *const MPI_UNWEIGHTED;
extern int *const MPI_WEIGHTS_EMPTY;
extern MPI_Fint *MPI_F_STATUS_IGNORE, *MPI_F_STATUSES_IGNORE;
extern MPI_F08_status *MPI_F08_STATUS_IGNORE, *MPI_F08_STATUSES_IGNORE;
#define BYWAY_DUPLICATE MPIR_Dup_fn
#endif

BYWAY_HANDLE(Comm);
BYWAY_HANDLE(Datatype);
BYWAY_HANDLE(Errhandler);
BYWAY_HANDLE(Group);
BYWAY_HANDLE(Info);
BYWAY_HANDLE(Message);
BYWAY_HANDLE(Op);
BYWAY_HANDLE(Request);
BYWAY_HANDLE(Session);
BYWAY_HANDLE(Win);
#undef BYWAY_HANDLE

/* The program's functions that the library calls. */
typedef void MPI_User_function(void *in, void *inout, int *len, MPI_Datatype *datatype);
typedef void MPI_User_function_c(void *in, void *inout, MPI_Count *len, MPI_Datatype *datatype);

typedef int MPI_Grequest_query_function(void *extra_state, MPI_Status *status);
typedef int MPI_Grequest_free_function(void *extra_state);
typedef int MPI_Grequest_cancel_function(void *extra_state, int complete);

typedef int MPI_Comm_copy_attr_function(MPI_Comm, int keyval, void *extra_state, void *in, void *out, int *flag);
typedef int MPI_Type_copy_attr_function(MPI_Datatype, int keyval, void *extra_state, void *in, void *out, int *flag);
typedef int MPI_Win_copy_attr_function(MPI_Win, int keyval, void *extra_state, void *in, void *out, int *flag);
typedef int MPI_Comm_delete_attr_function(MPI_Comm, int keyval, void *value, void *extra_state);
typedef int MPI_Type_delete_attr_function(MPI_Datatype, int keyval, void *value, void *extra_state);
typedef int MPI_Win_delete_attr_function(MPI_Win, int keyval, void *value, void *extra_state);
typedef MPI_Comm_copy_attr_function MPI_Copy_function;
typedef MPI_Comm_delete_attr_function MPI_Delete_function;

typedef void MPI_Comm_errhandler_function(MPI_Comm *, int *error_code, ...);
typedef void MPI_File_errhandler_function(MPI_File *, int *error_code, ...);
typedef void MPI_Session_errhandler_function(MPI_Session *, int *error_code, ...);
typedef void MPI_Win_errhandler_function(MPI_Win *, int *error_code, ...);
typedef MPI_Comm_errhandler_function MPI_Comm_errhandler_fn, MPI_Handler_function;
typedef MPI_File_errhandler_function MPI_File_errhandler_fn;
typedef MPI_Session_errhandler_function MPI_Session_errhandler_fn;
typedef MPI_Win_errhandler_function MPI_Win_errhandler_fn;

typedef int MPI_Datarep_extent_function(MPI_Datatype, MPI_Aint *extent, void *extra_state);
typedef int MPI_Datarep_conversion_function(void *user, MPI_Datatype, int count, void *file, MPI_Offset, void *);
typedef int MPI_Datarep_conversion_function_c(void *user, MPI_Datatype, MPI_Count, void *file, MPI_Offset, void *);

#ifndef MPI_ABI
MPI_Copy_function MPIR_Dup_fn;
#endif

/* The cast through `void (*)(void)` tells a compiler that the change of type is meant. */
#define BYWAY_FUNCTION(type, value) ((type *)(void (*)(void))value)
#define MPI_DUP_FN BYWAY_FUNCTION(MPI_Copy_function, BYWAY_DUPLICATE)
#define MPI_COMM_DUP_FN BYWAY_FUNCTION(MPI_Comm_copy_attr_function, BYWAY_DUPLICATE)
#define MPI_TYPE_DUP_FN BYWAY_FUNCTION(MPI_Type_copy_attr_function, BYWAY_DUPLICATE)
#define MPI_WIN_DUP_FN BYWAY_FUNCTION(MPI_Win_copy_attr_function, BYWAY_DUPLICATE)
#define MPI_NULL_COPY_FN ((MPI_Copy_function *)0)
#define MPI_COMM_NULL_COPY_FN ((MPI_Comm_copy_attr_function *)0)
#define MPI_TYPE_NULL_COPY_FN ((MPI_Type_copy_attr_function *)0)
#define MPI_WIN_NULL_COPY_FN ((MPI_Win_copy_attr_function *)0)
#define MPI_NULL_DELETE_FN ((MPI_Delete_function *)0)
#define MPI_COMM_NULL_DELETE_FN ((MPI_Comm_delete_attr_function *)0)
#define MPI_TYPE_NULL_DELETE_FN ((MPI_Type_delete_attr_function *)0)
#define MPI_WIN_NULL_DELETE_FN ((MPI_Win_delete_attr_function *)0)
#define MPI_CONVERSION_FN_NULL ((MPI_Datarep_conversion_function *)0)
#define MPI_CONVERSION_FN_NULL_C ((MPI_Datarep_conversion_function_c *)0)

/* The tools interface is left out, and has only what a program needs in order to compile. */
typedef struct MPI_T_enum_t *MPI_T_enum;
typedef struct MPI_T_cvar_handle_t *MPI_T_cvar_handle;
typedef struct MPI_T_pvar_handle_t *MPI_T_pvar_handle;
typedef struct MPI_T_pvar_session_t *MPI_T_pvar_session;
typedef struct MPI_T_event_registration_t *MPI_T_event_registration;
typedef struct MPI_T_event_instance_t *MPI_T_event_instance;
typedef int MPI_T_cb_safety, MPI_T_source_order;
typedef void MPI_T_event_cb_function(MPI_T_event_instance, MPI_T_event_registration, MPI_T_cb_safety, void *);
typedef void MPI_T_event_free_cb_function(MPI_T_event_registration, MPI_T_cb_safety, void *);
typedef void MPI_T_event_dropped_cb_function(MPI_Count, MPI_T_event_registration, int, MPI_T_cb_safety, void *);

#ifdef MPI_ABI
#define MPI_T_PVAR_ALL_HANDLES ((MPI_T_pvar_handle)1)
#else
extern const MPI_T_pvar_handle MPI_T_PVAR_ALL_HANDLES;
#endif

#include "byway_mpi/constants.h"

#define BYWAY_CALL(result, name, ...) result name(__VA_ARGS__), P##name(__VA_ARGS__);
#define BYWAY_LEFT_OUT(result, name, ...) result name(__VA_ARGS__), P##name(__VA_ARGS__);
#define BYWAY_EXTENSION(name)
#include "byway_mpi/functions.h"
#undef BYWAY_CALL
#undef BYWAY_LEFT_OUT
#undef BYWAY_EXTENSION

#ifdef __cplusplus
}
#endif

#endif
