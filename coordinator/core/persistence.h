/* Saves a durable job's state as changes that etcd can store, and restores it. This does no I/O. */
#pragma once

#include "coordinator/core/job.h"
#include "proto/storage/state.upb.h"

bool rw_job_has_changed(const rw_job *job);

/* Fills in what has changed since the last save, which must have been committed. With `whole` it is
 * everything, and no earlier save is needed any more. It leaves the tenant and the name alone.
 * `saved` points into the job, so encode it before the next event. */
void rw_job_save(rw_job *job, bool whole, rankwire_storage_Job *saved, upb_Arena *arena);
/* The last save is stored. */
void rw_job_committed(rw_job *job);

/* A new job takes the saves of an old one, in order, from a whole one on, and then resumes. After a
 * failure, which is RW_DATA_LOSS, it can only be destroyed. */
RW_MUST_USE rw_status rw_job_restore(rw_job *job, const rankwire_storage_Job *saved,
                                     rw_error *error);
RW_MUST_USE rw_status rw_job_resume(rw_job *job, rw_error *error);

void rw_failure_save(const rw_error *failure, rankwire_storage_Failure *saved, upb_Arena *arena);
void rw_failure_restore(const rankwire_storage_Failure *saved, rw_error *failure);
