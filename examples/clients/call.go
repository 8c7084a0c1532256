// Calls a worker's function with grpc-go. build.sh generates the stubs.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"call/pb"
)

// A failed call's error holds its status code and message.
func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// The server's certificate must have this name, or if it is empty, the address's host.
func connect(address, certs, name string) *grpc.ClientConn {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(filepath.Join(certs, "ca.crt"))))
	own := must(tls.LoadX509KeyPair(filepath.Join(certs, "tls.crt"), filepath.Join(certs, "tls.key")))
	config := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{own}, ServerName: name}
	return must(grpc.Dial(address, grpc.WithTransportCredentials(credentials.NewTLS(config))))
}

func addressOf(job *pb.JobStatus, name string) (string, error) {
	for _, row := range job.Workers {
		if row.Worker.Name == name {
			return net.JoinHostPort(row.Worker.Ip, fmt.Sprint(row.Worker.Port)), nil
		}
	}
	return "", fmt.Errorf("no worker named %s has joined", name)
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 6 {
		log.Fatal("usage: call COORDINATOR CERTS WORKER FUNCTION JSON")
	}
	certs, name, function, json := os.Args[2], os.Args[3], os.Args[4], os.Args[5]
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()

	coordinator := connect(os.Args[1], certs, os.Getenv("COORDINATOR_NAME"))
	defer coordinator.Close()
	// An empty request asks for the job that the certificate is for.
	job := must(pb.NewCoordinatorClient(coordinator).GetStatus(ctx, &pb.StatusRequest{}))

	worker := connect(must(addressOf(job, name)), certs, job.Job+"."+job.Tenant+".rankwire")
	defer worker.Close()
	request := &pb.RpcRequest{Function: &function, Message: []byte(json)}
	reply := must(pb.NewRpcBaseServiceClient(worker).InvokeRpc(ctx, request))
	fmt.Println(string(reply.Message))
}
