/* The names by which gRPC knows the methods in proto/, and their metadata. */
#pragma once

#define RW_PATH_SEND "/paddle.distributed.RpcBaseService/Send"
#define RW_PATH_INVOKE "/paddle.distributed.RpcBaseService/InvokeRpc"
#define RW_PATH_EXCHANGE "/rankwire.v1.Peer/Exchange"
#define RW_PATH_ATTEND "/rankwire.v1.Coordinator/Attend"
#define RW_PATH_GET_STATUS "/rankwire.v1.Coordinator/GetStatus"
#define RW_PATH_LIST_JOBS "/rankwire.v1.Coordinator/ListJobs"
#define RW_PATH_REMOVE_JOB "/rankwire.v1.Coordinator/RemoveJob"
#define RW_PATH_EVICT "/rankwire.v1.Coordinator/Evict"
#define RW_PATH_GET_STACK "/rankwire.v1.Inspector/GetStack"
#define RW_PATH_TRACE "/rankwire.v1.Inspector/Trace"
#define RW_PATH_RENEW "/rankwire.v1.Pass/Renew"
#define RW_PATH_FOLLOW "/rankwire.v1.Launcher/Follow"

#define RW_KEY_FUNCTION "rankwire-function"
#define RW_KEY_HELLO "rankwire-hello-bin"
#define RW_KEY_RENEWAL "rankwire-pass-bin"

/* Begins the message with which a standby coordinator rejects a call. */
#define RW_STANDING_BY "it stands by"
/* Begins the message of a worker whose table is older than its caller's. */
#define RW_TABLE_BEHIND "it has yet to hear"
