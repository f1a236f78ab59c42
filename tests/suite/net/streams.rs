//! The byte stream.

use std::convert::Infallible;
use std::io::ErrorKind;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, Version, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rdma_kit::net::Stream;

use super::rig::*;
use crate::support::pattern;

async fn streams() -> (Stream, Stream) {
    let (client, server) = pair_with(&options().window(50_000)).await;
    (client.into(), server.into())
}

/// The two families of traits differ only in the name of half-closing.
macro_rules! echo_after_half_close {
    ($half_close:ident) => {
        async || {
            let ((mut client, mut server), bytes) = (streams().await, pattern(1, 300_001));
            let asking = async {
                // An empty message is not the end of the stream.
                client.connection().send(b"").await.unwrap();
                assert_eq!(client.write(b"").await.unwrap(), 0);
                client.write_all(&bytes).await.unwrap();
                client.$half_close().await.unwrap();
                assert_eq!(
                    client.write(b"late").await.unwrap_err().kind(),
                    ErrorKind::BrokenPipe
                );
                let mut echo = Vec::new();
                client.read_to_end(&mut echo).await.unwrap();
                assert!(echo == bytes);
            };
            let echoing = async move {
                let mut all = vec![0; 7];
                server.read_exact(&mut all).await.unwrap();
                server.read_to_end(&mut all).await.unwrap();
                server.write_all(&all).await.unwrap();
            };
            join(asking, echoing).await;
        }
    };
}

fn tokios_traits_carry_bytes_both_ways_with_half_close() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    on_each_runtime(echo_after_half_close!(shutdown));
}

fn the_traits_of_futures_io_carry_bytes_both_ways_with_half_close() {
    use futures_util::{AsyncReadExt, AsyncWriteExt};
    on_each_runtime(echo_after_half_close!(close));
}

fn a_stream_dropped_in_a_blocked_write_does_not_block_its_connection() {
    use futures_util::AsyncWriteExt;
    on_one_runtime(async || {
        let (mut client, server) = streams().await;
        let connection = client.connection().clone();
        assert!(
            within(MOMENT, client.write_all(&[1; 200_000]))
                .await
                .is_none()
        );
        drop(client);
        let draining = async {
            for _ in 0..100 {
                if &next(server.connection()).await[..] == b"end" {
                    return true;
                }
            }
            false
        };
        assert!(matches!(
            join(connection.send(b"end"), draining).await,
            (Ok(()), true)
        ));
    });
}

fn hyper_serves_http2_over_it() {
    async fn reverse(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let mut body = request
            .into_body()
            .collect()
            .await
            .unwrap()
            .to_bytes()
            .to_vec();
        body.reverse();
        Ok(Response::new(body.into()))
    }
    on(
        &[Executor::TokioOneThread, Executor::TokioThreads],
        async || {
            let (near, far) = streams().await;
            let serving = server::conn::http2::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(far), service_fn(reverse));
            let serving = tokio::spawn(serving);
            let (sender, calling) =
                client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near))
                    .await
                    .unwrap();
            let calling = tokio::spawn(calling);
            join_all((0..8).map(async |seed| {
                let body = pattern(seed, seed as usize * 15_000);
                let request =
                    Request::post("http://rdma/reverse").body(Full::<Bytes>::from(body.clone()));
                let response = sender.clone().send_request(request.unwrap()).await.unwrap();
                assert_eq!(response.version(), Version::HTTP_2);
                let answer = response.into_body().collect().await.unwrap().to_bytes();
                assert!(answer.iter().eq(body.iter().rev()));
            }))
            .await;
            drop(sender);
            calling.await.unwrap().unwrap();
            // As over TCP, the server's own farewell may find the client gone.
            if let Err(error) = serving.await.unwrap() {
                crate::support::assert_mentions(format!("{error:?}"), "BrokenPipe");
            }
        },
    );
}

roles!(TESTS:
    tokios_traits_carry_bytes_both_ways_with_half_close,
    the_traits_of_futures_io_carry_bytes_both_ways_with_half_close,
    a_stream_dropped_in_a_blocked_write_does_not_block_its_connection,
    hyper_serves_http2_over_it,
);
