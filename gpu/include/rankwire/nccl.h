/* NCCL communicators that start safely, and do not hang on a dead rank.
 *
 * NCCL is loaded on first use: the copy that the process has, or else libnccl.so.2. Communicators
 * need 2.27 or later, and ids 2.14.
 * Without it, the driver or a device, the error is RW_FAILED_PRECONDITION and says which is
 * missing. NCCL's own traffic is not protected by Rankwire's TLS. */
#ifndef RANKWIRE_NCCL_H
#define RANKWIRE_NCCL_H

#include <rankwire/cuda.h>
#include <rankwire/ring.h>

struct ncclComm; /* ncclComm_t points to one */

/* As rw_ring_share_ids, where each segment is a new ncclUniqueId, good for one communicator. It
 * needs no GPU. Members may exchange the ids of their rings in different orders: a root that is
 * waiting for one ring makes the ids that are asked of it for another. */
RW_API RW_MUST_USE rw_status rw_nccl_unique_ids(rw_agent *agent, rw_ring ring, size_t count,
                                                double timeout, rw_buffer **ids, rw_error *error);

/* A non-blocking NCCL communicator, and a thread that watches it.
 *
 * It breaks when a member is LOST, when NCCL reports an asynchronous error to any member, when a
 * member's wait on it times out, or when an operation lacks a member that has left or has destroyed
 * its own. Its kernels are then stopped, which leaves their results undefined, and every function
 * here returns the cause until rw_comm_renew. */
typedef struct rw_comm rw_comm;

/* Returns when the communicator is ready on every member. `device` is a CUDA ordinal, or
 * RW_DEFAULT_DEVICE. If a member fails or dies, all fail, and a timeout names those that had not
 * come; all may then try again. To set rings up in different orders, give each a thread.
 * RW_DEFAULT_TIMEOUT is the join timeout. Free it with rw_comm_destroy, before the agent is
 * destroyed. */
RW_API RW_MUST_USE rw_status rw_comm_create(rw_agent *agent, rw_ring ring, int device,
                                            double timeout, rw_comm **comm, rw_error *error);

/* Replaces the communicator, broken or not, with one for the current generation. A ring of the
 * whole job takes all of its workers. Any other keeps the names that are still there, and its root
 * if that is among them. A worker that has just joined meets this with rw_comm_create. No other
 * thread may be using `comm`. If this fails, `comm` is broken. */
RW_API RW_MUST_USE rw_status rw_comm_renew(rw_comm *comm, double timeout, rw_error *error);

/* Lets the operations that were started finish, for the heartbeat timeout at most, and frees the
 * communicator. NCCL's members wait for each other in this, so all should destroy theirs in the
 * same order. If every operation has been waited for, a wait for slower members goes on in the
 * background after that timeout. No other thread may be using it. */
RW_API void rw_comm_destroy(rw_comm *comm);

/* This worker's place in the ring, the number of members, and the CUDA ordinal. */
RW_API int rw_comm_rank(const rw_comm *comm);
RW_API int rw_comm_size(const rw_comm *comm);
RW_API int rw_comm_device(const rw_comm *comm);

/* Gives the ncclComm_t to this thread, for one NCCL call or one group of them; any other thread
 * waits. Do not destroy or abort the handle, use it after rw_comm_release, or wait for a stream
 * while holding it: without ncclCommRevoke, kernels cannot be stopped until the release. */
RW_API RW_MUST_USE rw_status rw_comm_acquire(rw_comm *comm, struct ncclComm **handle,
                                             rw_error *error);

/* Waits until a call that returned ncclInProgress has put its work on its stream, and gives the
 * handle back, also if it fails. RW_DEFAULT_TIMEOUT is the call timeout. */
RW_API RW_MUST_USE rw_status rw_comm_release(rw_comm *comm, double timeout, rw_error *error);

/* Waits for the work on `stream`. RW_OK means that its results are good: the members have confirmed
 * that none had stopped its kernels. That needs an agent that is running. RW_DEFAULT_TIMEOUT is the
 * call timeout. */
RW_API RW_MUST_USE rw_status rw_comm_wait(rw_comm *comm, struct CUstream_st *stream, double timeout,
                                          rw_error *error);

/* As rw_comm_wait, for the work that has finished by now. After any other wait for a stream, ask
 * this before trusting the results. */
RW_API RW_MUST_USE rw_status rw_comm_check(rw_comm *comm, rw_error *error);

#endif
