// Calls a worker's function with grpc-java. build.sh generates the stubs.

import static java.util.concurrent.TimeUnit.SECONDS;

import com.google.protobuf.ByteString;
import io.grpc.ManagedChannel;
import io.grpc.StatusRuntimeException;
import io.grpc.netty.GrpcSslContexts;
import io.grpc.netty.NettyChannelBuilder;
import io.netty.handler.ssl.SslContext;
import java.io.File;
import java.io.IOException;
import java.util.NoSuchElementException;
import paddle.distributed.Rpc.RpcRequest;
import paddle.distributed.RpcBaseServiceGrpc;
import rankwire.v1.CoordinatorGrpc;
import rankwire.v1.CoordinatorOuterClass.JobStatus;
import rankwire.v1.CoordinatorOuterClass.StatusRequest;
import rankwire.v1.CoordinatorOuterClass.Worker;
import rankwire.v1.CoordinatorOuterClass.WorkerStatus;

public final class Call {
  /** The server's certificate must have this name, or if it is null, the address's host. */
  private static ManagedChannel connect(String address, String certs, String name)
      throws IOException {
    SslContext tls =
        GrpcSslContexts.forClient()
            .protocols("TLSv1.3") // Older versions of Netty leave it off.
            .trustManager(new File(certs, "ca.crt"))
            .keyManager(new File(certs, "tls.crt"), new File(certs, "tls.key"))
            .build();
    NettyChannelBuilder builder = NettyChannelBuilder.forTarget(address).sslContext(tls);
    return (name == null ? builder : builder.overrideAuthority(name)).build();
  }

  private static JobStatus lookUp(String coordinator, String certs) throws IOException {
    ManagedChannel channel = connect(coordinator, certs, System.getenv("COORDINATOR_NAME"));
    try {
      // An empty request asks for the job that the certificate is for.
      return CoordinatorGrpc.newBlockingStub(channel)
          .withDeadlineAfter(30, SECONDS)
          .getStatus(StatusRequest.getDefaultInstance());
    } finally {
      channel.shutdownNow();
    }
  }

  private static String addressOf(JobStatus job, String name) {
    for (WorkerStatus row : job.getWorkersList()) {
      Worker worker = row.getWorker();
      if (worker.getName().equals(name)) {
        String ip = worker.getIp();
        return (ip.contains(":") ? "[" + ip + "]" : ip) + ":" + worker.getPort();
      }
    }
    throw new NoSuchElementException("no worker named " + name + " has joined");
  }

  private static ByteString invoke(JobStatus job, String certs, String worker, RpcRequest request)
      throws IOException {
    String name = job.getJob() + "." + job.getTenant() + ".rankwire";
    ManagedChannel channel = connect(addressOf(job, worker), certs, name);
    try {
      return RpcBaseServiceGrpc.newBlockingStub(channel)
          .withDeadlineAfter(30, SECONDS)
          .invokeRpc(request)
          .getMessage();
    } finally {
      channel.shutdownNow();
    }
  }

  public static void main(String[] args) throws IOException {
    if (args.length != 5) {
      System.err.println("usage: Call COORDINATOR CERTS WORKER FUNCTION JSON");
      System.exit(2);
    }
    ByteString json = ByteString.copyFromUtf8(args[4]);
    RpcRequest request = RpcRequest.newBuilder().setFunction(args[3]).setMessage(json).build();
    try {
      JobStatus job = lookUp(args[0], args[1]);
      System.out.println(invoke(job, args[1], args[2], request).toStringUtf8());
    } catch (StatusRuntimeException | NoSuchElementException error) {
      // A status reads "CODE: message". Its causes tell why a connection failed.
      for (Throwable each = error; each != null; each = each.getCause()) {
        System.err.println(each == error ? error.getMessage() : each);
      }
      System.exit(1);
    }
  }
}
