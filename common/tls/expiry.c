#include "common/tls/expiry.h"

#include "common/tls/peer_certificates.h"

time_t rw_peer_expiry(grpc_call *call) {
  rw_peer_certificates shown = rw_peer_certificates_of_call(call);
  time_t end = RW_NO_EXPIRY;
  if (shown.leaf != NULL) {
    struct tm date = {0};
    end = ASN1_TIME_to_tm(X509_get0_notAfter(shown.leaf), &date) == 1 ? timegm(&date) : 0;
  }
  rw_peer_certificates_release(&shown);
  return end;
}
