/* Certificates as other tools make them. */
#pragma once

/* Writes a folder whose RSA certificate has these names and usages, in OpenSSL's syntax, and comes
 * with an intermediate of SECRET's authority. The files have a byte-order mark, CRLF line ends, no
 * last line end, and a PKCS #1 key. */
void issue_foreign(const char *folder, const char *names, const char *usages, unsigned bits);
