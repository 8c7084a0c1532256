/* `rankwire dashboard`: serves the page in cli/dashboard, and the status and stacks that it asks
 * for. It keeps nothing between requests, so it asks the job nothing while no page is open. */
#include <errno.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <signal.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/stacks.h"
#include "cli/status.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/telemetry/http.h"

static const char help[] =
    "Usage: rankwire dashboard [OPTION]...\n"
    "Serves a live page of a running job on loopback, until Ctrl-C, and prints its URL. Whoever\n"
    "has that URL, and can reach the port, sees the job's workers and their stacks.\n"
    "\n"
    "  --port PORT            the port on 127.0.0.1; else any that is free\n"
    "  --tenant NAME          the job's tenant, for an admin\n" RW_LAUNCH_HELP RW_COORDINATOR_HELP
        RW_JOB_HELP;

enum {
  TOKEN_BYTES = 16,
  COORDINATOR_SECONDS = 6, /* less than the HTTP server lets a connection last */
  HTTP_FORBIDDEN_REQUEST = 403,
  HTTP_NO_ANSWER = 502
};

/* The build turns each file into a list of its bytes. */
static const unsigned char html[] = {
#include "cli/dashboard/page.html.inc"
};
static const unsigned char css[] = {
#include "cli/dashboard/page.css.inc"
};
static const unsigned char script[] = {
#include "cli/dashboard/page.js.inc"
};

static const struct {
  const char *name, *type;
  rw_bytes bytes;
} files[] = {{"", "text/html; charset=utf-8", {html, sizeof html}},
             {"page.css", "text/css; charset=utf-8", {css, sizeof css}},
             {"page.js", "text/javascript; charset=utf-8", {script, sizeof script}}};

static const char *const guard_headers[][2] = {
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
     "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for "
     "'script'"},
    {"Referrer-Policy", "no-referrer"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"X-Content-Type-Options", "nosniff"},
    {"Cache-Control", "no-store"}};

/* It does not change once the port is open. */
typedef struct dashboard {
  rw_job_view view;
  char tenant[RW_MAX_NAME + 1];
  char root[(2 * TOKEN_BYTES) + sizeof "//"]; /* "/TOKEN/", with which every path begins */
} dashboard;

static int reply(struct evhttp_request *request, int status, const char *type, rw_bytes body) {
  evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", type);
  evbuffer_add(evhttp_request_get_output_buffer(request), body.data, body.size);
  return status;
}

static int reply_text(struct evhttp_request *request, int status, const char *text) {
  return reply(request, status, "text/plain; charset=utf-8", (rw_bytes){text, strlen(text)});
}

static int reply_failure(struct evhttp_request *request, const rw_error *error) {
  return reply_text(request, error->code == RW_NOT_FOUND ? HTTP_NOTFOUND : HTTP_NO_ANSWER,
                    rw_job_view_line(rw_view(error->message)).text);
}

static int reply_status(struct evhttp_request *request, const rw_job_view *view) {
  char *json = NULL;
  size_t size = 0;
  FILE *out = open_memstream(&json, &size);
  if (out != NULL) {
    rw_status_write_json(out, view);
  }
  int status = out != NULL && fclose(out) == 0
                   ? reply(request, HTTP_OK, "application/json", (rw_bytes){json, size})
                   : reply_text(request, HTTP_INTERNAL, "no memory for the status");
  free(json);
  return status;
}

/* A lost worker and its replacement have the same name. */
static rw_status fetch_stack(const rw_job_view *view, const char *name, char **text,
                             rw_error *error) {
  for (size_t i = 0; i < view->worker_count + view->candidate_count; i++) {
    rw_job_row row = rw_job_view_row(view, i);
    if (row.name[0] != '\0' && strcmp(row.name, name) == 0 && row.state != RW_LOST &&
        row.state != RW_COMPLETED) {
      return rw_stack_fetch(view->runtime, view->runtime->settings.job, &row, text, error);
    }
  }
  return rw_fail(error, RW_NOT_FOUND, "no live worker is called \"%s\"", name);
}

/* `stack?worker=NAME` */
static int reply_stack(struct evhttp_request *request, const rw_job_view *view) {
  const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
  struct evkeyvalq fields;
  (void)evhttp_parse_query_str(query == NULL ? "" : query, &fields);
  const char *name = evhttp_find_header(&fields, "worker");
  char *text = NULL;
  rw_error error;
  int status = fetch_stack(view, name == NULL ? "" : name, &text, &error) == RW_OK && text != NULL
                   ? reply_text(request, HTTP_OK, text)
                   : reply_failure(request, &error);
  free(text);
  evhttp_clear_headers(&fields);
  return status;
}

/* Another site's page can reach this port under a name of its own that it resolves to loopback. The
 * port is not compared, since a tunnel may change it. */
static bool is_for_loopback(struct evhttp_request *request) {
  const char *host = evhttp_request_get_host(request);
  return host != NULL && (strcmp(host, "127.0.0.1") == 0 || strcasecmp(host, "localhost") == 0 ||
                          strcmp(host, "[::1]") == 0);
}

static int answer(void *context, struct evhttp_request *request) {
  const dashboard *self = context;
  for (size_t i = 0; i < RW_COUNT(guard_headers); i++) {
    evhttp_add_header(evhttp_request_get_output_headers(request), guard_headers[i][0],
                      guard_headers[i][1]);
  }
  const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
  size_t root = strlen(self->root);
  if (!is_for_loopback(request) || path == NULL || strlen(path) < root ||
      CRYPTO_memcmp(path, self->root, root) != 0) {
    return reply_text(request, HTTP_FORBIDDEN_REQUEST,
                      "open the whole URL that `rankwire dashboard` printed");
  }
  const char *name = path + root;
  for (size_t i = 0; i < RW_COUNT(files); i++) {
    if (strcmp(name, files[i].name) == 0) {
      return reply(request, HTTP_OK, files[i].type, files[i].bytes);
    }
  }
  bool wants_stack = strcmp(name, "stack") == 0;
  if (!wants_stack && strcmp(name, "status") != 0) {
    return reply_text(request, HTTP_NOTFOUND, "there is no such page");
  }
  rw_job_view view = self->view;
  view.arena = rw_arena_create();
  rw_error error;
  int status = rw_job_view_refresh(&view, &error) == RW_OK
                   ? (wants_stack ? reply_stack : reply_status)(request, &view)
                   : reply_failure(request, &error);
  upb_Arena_Free(view.arena);
  return status;
}

/* The page stays with the job that it found, when others start on the same coordinator. */
static void keep_to_job(dashboard *self) {
  rw_job_view_text(self->tenant, rankwire_v1_JobStatus_tenant(self->view.status));
  rw_job_view_text(self->view.runtime->settings.job, rankwire_v1_JobStatus_job(self->view.status));
  self->view.tenant = self->tenant;
}

static rw_status make_root(dashboard *self, rw_error *error) {
  uint64_t token[TOKEN_BYTES / sizeof(uint64_t)];
  if (RAND_bytes((unsigned char *)token, sizeof token) != 1) {
    return rw_fail(error, RW_INTERNAL, "OpenSSL has no random bytes for the token");
  }
  (void)snprintf(self->root, sizeof self->root, "/%016" PRIx64 "%016" PRIx64 "/", token[0],
                 token[1]);
  return RW_OK;
}

/* There is nothing to undo, and a worker that is slow to answer must not delay the end. */
static void end(int signal_number RW_UNUSED) { _exit(EXIT_SUCCESS); }

/* Returns only if it fails. */
static rw_status serve(dashboard *self, const rw_options *options, uint16_t port, rw_error *error) {
  RW_TRY(rw_job_view_open(&self->view, options, RW_ROLE_OBSERVER, error));
  keep_to_job(self);
  RW_TRY(make_root(self, error));
  rw_http_site site = {.what = "dashboard",
                       .remedy = "give --port a free one, or leave it out",
                       .answer = answer,
                       .context = self,
                       .may_block = true};
  rw_address address = {"127.0.0.1", port};
  rw_http *http = NULL;
  RW_TRY(rw_http_create(&address, &site, &http, error));
  (void)signal(SIGINT, end);
  (void)signal(SIGTERM, end);
  printf("http://%s%s\n", rw_address_format(&address).text, self->root);
  while (fflush(stdout) == 0 && !ferror(stdout)) {
    pause();
  }
  rw_status status =
      rw_fail(error, RW_UNKNOWN, "cannot write to standard output: %s", strerror(errno));
  rw_http_destroy(http);
  return status;
}

int rw_cli_dashboard(int argc, char **argv) {
  static const struct option table[] = {{"port", required_argument, NULL, RW_FLAG_OWN},
                                        RW_TENANT_FLAG,
                                        RW_LAUNCH_FLAG,
                                        RW_COORDINATOR_FLAG,
                                        RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  options.connect_timeout = COORDINATOR_SECONDS;
  long port = 0;
  rw_flags flags = {"dashboard", help, table, .options = &options};
  while (rw_flags_next(&flags, argc, argv)) {
    if (!rw_text_to_integer(optarg, 0, UINT16_MAX, &port)) {
      rw_cli_usage("dashboard", "--port is \"%s\": give a number up to 65535", optarg);
    }
  }
  dashboard self = {.view = {.tenant = flags.tenant, .launch = flags.launch}};
  rw_error error;
  rw_status status = serve(&self, &options, (uint16_t)port, &error);
  rw_job_view_close(&self.view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
