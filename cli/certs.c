/* `rankwire certs`: a new authority, folders of certificates issued from one, and revocations. */
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "common/base/text.h"
#include "common/config/settings.h"
#include "common/tls/certificate_folder.h"
#include "common/tls/crl.h"

enum { DEFAULT_DAYS = 90, MAX_DAYS = 3650, MAX_HOSTS = 64 };
enum {
  FLAG_CA = RW_FLAG_OWN,
  FLAG_ROLE,
  FLAG_TENANT,
  FLAG_JOB,
  FLAG_DAYS,
  FLAG_OUT,
  FLAG_HOST,
  FLAG_SERIAL
};

static const char help[] =
    "Usage: rankwire certs init DIR\n"
    "       rankwire certs issue [--ca DIR] --role ROLE [OPTION]... --out DIR\n"
    "       rankwire certs revoke --ca DIR [--serial HEX]... [CERTIFICATE]...\n"
    "\n"
    "init makes an authority in DIR (ca.crt, ca.key), and never replaces one.\n"
    "issue makes or renews a folder (ca.crt, tls.crt, tls.key) for RANKWIRE_CERTS or a stock\n"
    "gRPC client, and copies the authority's ca.crl into it.\n"
    "revoke adds certificates, each a file or a folder, to the authority's ca.crl. They are\n"
    "refused by each process whose folder gets that file. The secret cannot revoke.\n"
    "\n"
    "  --ca DIR       the authority; else the secret signs (RANKWIRE_SECRET, or its file)\n"
    "  --role ROLE    worker, client, observer, coordinator or admin\n"
    "  --tenant NAME  the tenant; else \"default\"\n"
    "  --job NAME     the one job in which the certificate holds; else all of the tenant's\n"
    "  --host NAME    a further DNS name or IP address; may be repeated\n"
    "  --days N       how long the certificate holds; else 90\n"
    "  --out DIR      the folder to write\n"
    "  --serial HEX   revoke by a serial number, as the audit log gives it; may be repeated\n"
    "  -h, --help     show this\n";

typedef struct issue_flags {
  const char *ca, *role, *tenant, *job, *days, *out;
  const char *hosts[MAX_HOSTS];
  size_t host_count;
} issue_flags;

static int init(int argc, char **argv) {
  static const struct option table[] = {{"help", no_argument, NULL, 'h'}, {0}};
  rw_flags flags = {"certs init", help, table, .takes_arguments = true};
  (void)rw_flags_next(&flags, argc, argv);
  if (argc - optind != 1 || rw_flags_trim(argv[optind])[0] == '\0') {
    rw_cli_usage("certs init", "give one folder for the authority");
  }
  const char *folder = rw_flags_trim(argv[optind]);
  rw_error error;
  rw_status status = rw_authority_init(folder, &error);
  if (status == RW_ALREADY_EXISTS) {
    rw_fail(&error, status, "%s, and an authority is never replaced: choose another folder",
            error.message);
  }
  if (status != RW_OK) {
    return rw_cli_failed(&error);
  }
  rw_say("made an authority in %s; whoever can read its ca.key can issue any certificate", folder);
  return EXIT_SUCCESS;
}

static rw_status identity_from_flags(const issue_flags *flags, rw_identity *identity,
                                     rw_error *error) {
  RW_TRY(rw_role_parse(flags->role, &identity->role, error));
  if (!rw_role_has_tenant(identity->role)) {
    if (flags->tenant != NULL || flags->job != NULL) {
      return rw_fail(error, RW_INVALID_ARGUMENT,
                     "the %s role holds in every job: leave out --tenant and --job", flags->role);
    }
    return RW_OK;
  }
  const char *tenant = flags->tenant != NULL ? flags->tenant : RW_DEFAULT_SCOPE;
  RW_TRY(rw_scope_check("tenant", tenant, error));
  if (flags->job != NULL) {
    RW_TRY(rw_scope_check("job", flags->job, error));
  }
  rw_text_copy(identity->tenant, sizeof identity->tenant, tenant);
  rw_text_copy(identity->job, sizeof identity->job, flags->job);
  return RW_OK;
}

static rw_status request_from_flags(const issue_flags *flags, rw_certificate_request *request,
                                    rw_error *error) {
  if (flags->role == NULL || flags->out == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "%s is required",
                   flags->role == NULL ? "--role" : "--out");
  }
  long days = DEFAULT_DAYS;
  if (flags->days != NULL && !rw_text_to_integer(flags->days, 1, MAX_DAYS, &days)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "--days is \"%s\": use a whole number from 1 to %d",
                   flags->days, MAX_DAYS);
  }
  for (size_t i = 0; i < flags->host_count; i++) {
    RW_TRY(rw_certificate_host_check(flags->hosts[i], error));
  }
  time_t now = time(NULL);
  *request = (rw_certificate_request){.hosts = flags->hosts,
                                      .host_count = flags->host_count,
                                      .start = now,
                                      .end = now + (days * RW_DAY_SECONDS)};
  return identity_from_flags(flags, &request->identity, error);
}

static rw_status find_authority(const char *folder, rw_authority **authority, rw_error *error) {
  if (folder != NULL) {
    return rw_authority_open(folder, authority, error);
  }
  char secret[RW_MAX_SECRET + 1];
  RW_TRY(rw_secret_accept("RANKWIRE_SECRET", getenv("RANKWIRE_SECRET"), secret, error));
  rw_status status = rw_authority_from_secret(secret, authority, error);
  explicit_bzero(secret, sizeof secret);
  return status;
}

static rw_status copy_crl(const issue_flags *flags, rw_bundle *bundle, rw_error *error) {
  rw_path source;
  rw_path target;
  RW_TRY(rw_path_join(flags->ca, RW_CRL_FILE, &source, error));
  RW_TRY(rw_path_join(flags->out, RW_CRL_FILE, &target, error));
  return rw_crl_merge_files(source.text, target.text, &bundle->crl, error);
}

static rw_status write_certificate(const issue_flags *flags, const rw_certificate_request *request,
                                   rw_error *error) {
  rw_authority *authority = NULL;
  RW_TRY(find_authority(flags->ca, &authority, error));
  rw_bundle bundle;
  rw_status status = rw_authority_issue(authority, request, &bundle, error);
  rw_authority_destroy(authority);
  if (status == RW_OK) {
    /* Only --ca can mean a change of authority. */
    const char *signer = flags->ca == NULL ? bundle.authority : NULL;
    status = rw_folder_check_renewal(flags->out, &request->identity, signer, error);
  }
  if (status == RW_OK && flags->ca != NULL) {
    status = copy_crl(flags, &bundle, error);
  }
  if (status == RW_OK) {
    status = rw_folder_write(flags->out, &bundle, error);
  }
  rw_bundle_release(&bundle);
  return status;
}

static int issue(int argc, char **argv) {
  static const struct option table[] = {
      {"ca", required_argument, NULL, FLAG_CA},
      {"role", required_argument, NULL, FLAG_ROLE},
      {"tenant", required_argument, NULL, FLAG_TENANT},
      {"job", required_argument, NULL, FLAG_JOB},
      {"days", required_argument, NULL, FLAG_DAYS},
      {"out", required_argument, NULL, FLAG_OUT},
      {"host", required_argument, NULL, FLAG_HOST},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  issue_flags given = {0};
  const char **values[] = {&given.ca,  &given.role, &given.tenant,
                           &given.job, &given.days, &given.out};
  rw_flags flags = {"certs issue", help, .table = table};
  while (rw_flags_next(&flags, argc, argv)) {
    if (flags.flag != FLAG_HOST) {
      *values[flags.flag - FLAG_CA] = optarg;
    } else if (given.host_count < MAX_HOSTS) {
      given.hosts[given.host_count++] = optarg;
    } else {
      rw_cli_usage("certs issue", "give --host at most %d times", MAX_HOSTS);
    }
  }
  rw_certificate_request request = {0};
  rw_error error;
  if (request_from_flags(&given, &request, &error) != RW_OK) {
    rw_cli_usage("certs issue", "%s", error.message);
  }
  if (write_certificate(&given, &request, &error) != RW_OK) {
    return rw_cli_failed(&error);
  }
  /* A forgotten --ca is no error, so the message names the signer. */
  rw_say("wrote %s, for %s; signed by %s%s", given.out,
         rw_identity_describe(&request.identity).text,
         given.ca != NULL ? "the authority in " : "the secret, as there is no --ca",
         given.ca != NULL ? given.ca : "");
  return EXIT_SUCCESS;
}

/* Also as `openssl x509 -text` prints one, with colons. */
static ASN1_INTEGER *parse_serial(const char *text) {
  char digits[sizeof(rw_serial_text)] = "";
  size_t size = 0;
  const char *next = text;
  for (; *next != '\0' && size + 1 < sizeof digits; next++) {
    if (*next != ':') {
      digits[size++] = *next;
    }
  }
  BIGNUM *number = NULL;
  if (*next != '\0' || strspn(digits, "0123456789abcdefABCDEF") != size ||
      BN_hex2bn(&number, digits) == 0) {
    rw_cli_usage("certs revoke",
                 "--serial is \"%.100s\": give hexadecimal digits, as the audit log does", text);
  }
  ASN1_INTEGER *serial = BN_to_ASN1_INTEGER(number, NULL);
  BN_free(number);
  return serial;
}

static rw_status write_crl(const char *ca, char **paths, rw_serials *serials, rw_error *error) {
  rw_authority *authority = NULL;
  RW_TRY(rw_authority_open(ca, &authority, error));
  rw_status status = RW_OK;
  for (; status == RW_OK && *paths != NULL; paths++) {
    status = rw_authority_find_serial(authority, rw_flags_trim(*paths), serials, error);
  }
  status = status == RW_OK ? rw_authority_revoke(authority, ca, serials, error) : status;
  rw_authority_destroy(authority);
  return status;
}

static int revoke_certificates(int argc, char **argv) {
  static const struct option table[] = {
      {"ca", required_argument, NULL, FLAG_CA},
      {"serial", required_argument, NULL, FLAG_SERIAL},
      {"help", no_argument, NULL, 'h'},
      {0},
  };
  rw_openssl_init();
  const char *ca = NULL;
  rw_serials *serials = sk_ASN1_INTEGER_new_null();
  rw_flags flags = {"certs revoke", help, table, .takes_arguments = true};
  while (rw_flags_next(&flags, argc, argv)) {
    if (flags.flag == FLAG_CA) {
      ca = optarg;
    } else {
      sk_ASN1_INTEGER_push(serials, parse_serial(optarg));
    }
  }
  if (ca == NULL) {
    rw_cli_usage("certs revoke",
                 "--ca is required. What the secret has signed cannot be revoked, since processes "
                 "that use it read no list: change the secret");
  }
  if (optind == argc && sk_ASN1_INTEGER_num(serials) == 0) {
    rw_cli_usage("certs revoke", "give a certificate's file or folder, or --serial");
  }
  rw_error error;
  rw_status status = write_crl(ca, argv + optind, serials, &error);
  for (int i = 0; status == RW_OK && i < sk_ASN1_INTEGER_num(serials); i++) {
    rw_say("revoked the serial number %s",
           rw_serial_format(sk_ASN1_INTEGER_value(serials, i)).text);
  }
  sk_ASN1_INTEGER_pop_free(serials, ASN1_INTEGER_free);
  if (status != RW_OK) {
    return rw_cli_failed(&error);
  }
  rw_say("wrote " RW_CRL_FILE " in %s; copy it beside the ca.crt of every coordinator and worker",
         ca);
  return EXIT_SUCCESS;
}

int rw_cli_certs(int argc, char **argv) {
  if (argc < 2) {
    rw_cli_usage("certs", "say what to do: init, issue or revoke");
  }
  if (strcmp(argv[1], "init") == 0) {
    return init(argc - 1, argv + 1);
  }
  if (strcmp(argv[1], "issue") == 0) {
    return issue(argc - 1, argv + 1);
  }
  if (strcmp(argv[1], "revoke") == 0) {
    return revoke_certificates(argc - 1, argv + 1);
  }
  if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
    rw_cli_help(help);
  }
  rw_cli_usage("certs", "there is no command \"certs %s\": use init, issue or revoke", argv[1]);
}
