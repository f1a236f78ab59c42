//! Hosts with several NICs or none. Each side is a process with settings of its own.

use std::time::Duration;

use futures_util::future::join;
use rdma_kit::net::{Node, Options};
use rdma_kit::rpc::{Endpoint, Method, Server};
use rdma_kit::{Buffer, QueuePair, Tcp};

use super::network::Network;
use super::other_host::echo_all;
use super::traffic::messages;
use crate::rpc::ECHO;
use crate::support::harness::{command_for, pass_with_leaks};
use crate::support::programs::output_of;
use crate::support::{PATIENCE, pattern};

/// Pulls its bulk into a buffer of the server's domain, and answers with that.
const LAND: Method = Method::new("land");

/// `eth0` is only for management. Of two equal NICs, the first has a subnet that joins nothing.
pub const TWO_NICS: &str = "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore && \
    ip link add name apart type veth peer name stub && ip link add name joined link eth0 type macvlan && \
    ip address add 10.78.0.$GUEST/24 dev apart && ip address add 10.8$GUEST.0.1/24 dev joined && \
    ip address add 10.79.0.$GUEST/24 dev joined && \
    for it in apart stub joined; do ip link set $it up; done && \
    rdma link add rxe1 type rxe netdev apart && rdma link add rxe2 type rxe netdev joined";
pub const ONE_NIC: &str = "rdma link delete rxe1; rdma link delete rxe2; \
    ip link delete apart; ip link delete joined";

roles!(PEERS: servers_of_each_kind, clients_of_each_kind);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// An `Endpoint`, a `net` listener and a `Server`, on three ports from `PORT` on.
#[tokio::main(flavor = "current_thread")]
async fn servers_of_each_kind() {
    let (host, port) = (variable("HOST").unwrap(), variable("PORT").unwrap());
    let [calls, messages, services] =
        [0, 1, 2].map(|it| format!("{host}:{}", port.parse::<u16>().unwrap() + it));
    let (mut builder, mut options) = (crate::rpc::server(), Options::new().peer_timeout(PATIENCE));
    if variable("ALL").is_some() {
        (builder, options) = (builder.all_devices(), options.all_devices());
    }
    let endpoint = builder.listen(calls).unwrap();
    let listener = Node::new().unwrap().listen_with(messages, &options).await;
    let own = std::sync::Arc::new(std::sync::OnceLock::<Server>::new());
    let server = Server::builder()
        .settings(Endpoint::builder().peer_timeout(PATIENCE))
        .serve(ECHO, async |request| Ok(request.into_inner()))
        .serve_with(LAND, own.clone(), async |server, request| {
            let buffer = Buffer::allocate(server.get().unwrap().domain(), request.bulk_len())?;
            Ok(request.pull_into(buffer).await?)
        });
    let server = own.get_or_init(|| server.listen(services).unwrap());
    let serving = join(
        echo_all(listener.unwrap()),
        server.clone().run(tokio::spawn),
    );
    let _ = rdma_kit::tokio::run_until(&endpoint, serving).await;
}

/// Prints the device and the transport by which it has reached each, or the error.
#[tokio::main(flavor = "current_thread")]
async fn clients_of_each_kind() {
    let (host, port) = (variable("HOST").unwrap(), variable("PORT").unwrap());
    let [calls, messages_at, services] =
        [0, 1, 2].map(|it| format!("{host}:{}", port.parse::<u16>().unwrap() + it));
    let mut settings = QueuePair::builder();
    if variable("LAST_RESORT").is_some() {
        settings = settings.tcp(Tcp::AsLastResort);
    }
    let timeout = Duration::from_secs(if variable("HOPELESS").is_some() {
        5
    } else {
        30
    });
    let builder = || {
        Endpoint::builder()
            .peer_timeout(PATIENCE)
            .connect_timeout(timeout)
    };
    let mut outcomes = Vec::new();
    for (address, lands) in [(services, true), (calls, false)] {
        let endpoint = builder().queue_pair(settings.clone()).build().unwrap();
        let calling = async {
            let (session, bytes) = (endpoint.connect(address).await?, pattern(1, 100_000));
            assert!(session.call(ECHO, &bytes).await?[..] == bytes);
            if lands && variable("LANDS").is_some() {
                let landing = Buffer::allocate(endpoint.domain(), bytes.len())?;
                let place = landing.as_ptr();
                let reply = session
                    .call(LAND, ())
                    .bulk(bytes.clone())
                    .reply_into(landing)
                    .await?;
                assert!(reply[..] == bytes && reply.as_ptr() == place);
            }
            anyhow::Ok(format!(
                "{} {}",
                session.domain().device().name(),
                session.transport()
            ))
        };
        if variable("PINNED").is_some() {
            endpoint.domain();
        }
        outcomes.push(
            rdma_kit::tokio::run_until(&endpoint, calling)
                .await
                .unwrap(),
        );
    }
    let node = Node::new().unwrap();
    let options = Options::new().queue_pair(settings).peer_timeout(PATIENCE);
    let options = options.connect_timeout(timeout);
    let sending = async {
        let connection = node.connect_with(messages_at, &options).await?;
        messages(&connection, 1).await?;
        assert!(node.allocator().domain() == connection.domain());
        anyhow::Ok(format!(
            "{} {}",
            node.device().name(),
            connection.transport()
        ))
    };
    outcomes.push(sending.await);
    for outcome in outcomes {
        println!("{}", outcome.unwrap_or_else(|error| format!("{error:#}")));
    }
    pass_with_leaks();
}

/// Starts the servers on the other guest. `settings` are variables, as a shell takes them.
pub fn serve(network: &mut Network, port: u16, settings: &str) {
    play_there(
        network,
        "servers_of_each_kind",
        &format!("{settings} PORT={port}"),
    );
}

pub fn play_there(network: &mut Network, role: &str, settings: &str) {
    let suite = std::env::current_exe().unwrap();
    let suite = suite.to_str().unwrap().replace('\'', r"'\''");
    network.there(&format!(
        "{settings} RDMA_TEST_ROLE={role} timeout 400 '{suite}' >/dev/null & \
         echo $! >>$TMPDIR/servers"
    ));
}

pub const STOP_SERVERS: &str = "kill $(cat $TMPDIR/servers); rm $TMPDIR/servers; sleep 1";

/// What the clients say of the `Server`, the `Endpoint` and the `net` listener.
#[track_caller]
pub fn assert_reached(port: u16, settings: &str, expected: [&str; 3]) {
    let mut client = command_for("clients_of_each_kind");
    client.env("PORT", port.to_string());
    client.envs(settings.split(' ').filter_map(|it| it.split_once('=')));
    let said = output_of(&mut client);
    let matching = said
        .lines()
        .zip(expected)
        .filter(|(line, expected)| line.contains(expected));
    assert_eq!(
        matching.count(),
        3,
        "{settings}: {expected:?} is not\n{said}"
    );
}
