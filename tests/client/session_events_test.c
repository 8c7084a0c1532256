/* The order of a session's events, when one comes while its owner is still being told of another.
 * The owner's callback does here what another thread would. */
#include <criterion/criterion.h>
#include <semaphore.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"
#include "common/transport/shm/shm_transport.h"
#include "common/transport/stream/session_transport.h"

typedef struct scripted_stream {
  rw_transport base;
  const rw_transport_events *events;
  void *context;
} scripted_stream;

static scripted_stream streams[2];
static rw_timers *timers;
static rw_transport *session;
static int closings;

static void start(rw_transport *transport, const rw_transport_events *events, void *context) {
  scripted_stream *stream = RW_CONTAINER(transport, scripted_stream, base);
  stream->events = events;
  stream->context = context;
}

static bool write_batch(rw_transport *transport RW_UNUSED, const rw_batch *batch RW_UNUSED) {
  return false;
}

static void ignore(rw_transport *transport RW_UNUSED) {}

static void end_stream(int number, rw_status code) {
  streams[number].events->closed(streams[number].context, code, "");
}

static void on_closed(void *context RW_UNUSED, rw_status code RW_UNUSED,
                      const char *details RW_UNUSED) {
  closings++;
}

static const rw_transport_methods methods = {
    .start = start, .write = write_batch, .abort = ignore, .destroy = ignore};

static void open_session(bool serving, void (*interrupted)(void *, rw_status, const char *)) {
  static const uint8_t count_of_none[8] = {0x80};
  static rw_transport_events events = {.closed = on_closed};
  events.interrupted = interrupted;
  streams[0].base.methods = streams[1].base.methods = &methods;
  cr_assert_eq(rw_timers_create("timers", &timers, NULL), RW_OK);
  session = rw_session_transport_create(&streams[0].base, timers, serving);
  session->methods->start(session, &events, NULL);
  streams[0].events->received(streams[0].context, count_of_none, sizeof count_of_none);
  streams[0].events->caught_up(streams[0].context);
}

static void close_session(void) {
  session->methods->destroy(session);
  rw_timers_destroy(timers);
}

TestSuite(session_events, .fini = close_session);

static void resume_and_be_refused(void *context RW_UNUSED, rw_status code RW_UNUSED,
                                  const char *details RW_UNUSED) {
  cr_assert(rw_session_transport_prepare(session));
  rw_session_transport_resume(session, &streams[1].base);
  end_stream(1, RW_NOT_FOUND);
  cr_assert_eq(closings, 0);
}

Test(session_events, a_caller_closes_once_and_after_the_interruption) {
  open_session(false, resume_and_be_refused);
  end_stream(0, RW_UNAVAILABLE);
  cr_assert_eq(closings, 1);
}

static void offer_a_stream(void *context RW_UNUSED, rw_status code RW_UNUSED,
                           const char *details RW_UNUSED) {
  cr_assert_not(rw_session_transport_prepare(session));
}

/* Otherwise the expiry that its owner then sets would apply to the resumed session. */
Test(session_events, a_server_takes_no_stream_until_it_knows_of_the_interruption) {
  open_session(true, offer_a_stream);
  end_stream(0, RW_CANCELLED);
  cr_assert(rw_session_transport_prepare(session));
  rw_session_transport_resume(session, &streams[1].base);
  end_stream(1, RW_OK);
  cr_assert_eq(closings, 1);
}

static rw_transport *server_end;
static sem_t told;
static size_t bytes_received, received_before_interruption;

static void reply(void) {
  rw_batch batch = {.frames = rw_buffer_copy("r", 1)};
  cr_assert(server_end->methods->write(server_end, &batch));
  rw_buffer_unref(batch.frames);
}

static void reply_again_and_leave(void *context RW_UNUSED, const uint8_t *data RW_UNUSED,
                                  size_t size) {
  bytes_received += size;
  if (bytes_received == 1) {
    reply();
    streams[0].events->interrupted(streams[0].context, RW_UNAVAILABLE, "");
  }
}

static void tell(void *context RW_UNUSED, rw_status code, const char *details RW_UNUSED) {
  if (code == RW_UNAVAILABLE) {
    received_before_interruption = bytes_received;
  }
  sem_post(&told);
}

static void caught_up(void *context RW_UNUSED) {}

Test(shared_memory_events, a_caller_gets_the_last_replies_before_the_interruption) {
  static const rw_transport_events events = {reply_again_and_leave, caught_up, .closed = tell,
                                             .interrupted = tell};
  rw_options options = RW_OPTIONS_INIT;
  options.insecure = true;
  rw_runtime *runtime = NULL;
  cr_assert_eq(rw_runtime_create(&options, RW_ROLE_WORKER, &runtime, NULL), RW_OK);
  sem_init(&told, 0, 0);
  streams[0].base.methods = streams[1].base.methods = &methods;
  rw_shm_offer offer;
  rw_transport *caller_end = rw_shm_transport_offer(runtime->shm_poller, &offer);
  cr_assert_not_null(caller_end);
  rw_shm_transport_attach(caller_end, &streams[0].base);
  caller_end->methods->start(caller_end, &events, NULL);
  server_end = rw_shm_transport_accept(runtime->shm_poller, &offer, &streams[1].base);
  server_end->methods->start(server_end, &events, NULL);
  reply();
  streams[0].events->caught_up(streams[0].context);
  sem_wait(&told);
  cr_expect_eq(received_before_interruption, 2);

  for (int i = 0; i < 2; i++) {
    end_stream(i, RW_OK);
    sem_wait(&told);
  }
  caller_end->methods->destroy(caller_end);
  server_end->methods->destroy(server_end);
  rw_runtime_destroy(runtime);
}
