use std::io::ErrorKind::{ConnectionRefused, HostUnreachable, TimedOut};
use std::net::TcpListener;

use super::*;

/// What a dial reports after these failures of its attempts.
fn verdict(timeout: Duration, failures: impl IntoIterator<Item = Error>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let dial = Dial {
        target: Target::resolved(address).unwrap(),
        handshake: Handshake::Tcp,
        data: Vec::new(),
        tail: Vec::new(),
        stays_short: true,
        timeout,
        retries: true,
        freedom: Freedom::None,
        detour: None,
    };
    let mut connector = Connector::start(dial, None, Vec::new()).unwrap();
    for error in failures {
        (connector.note(address, Failure::Unreachable(error))).unwrap();
    }
    connector.take_failure().to_string()
}

#[test]
fn an_attempt_that_the_deadline_cuts_short_hides_no_earlier_failure() {
    let of = |kind: io::ErrorKind| Error::io("connect", kind);
    let time_outs: [&dyn Fn() -> Error; 2] = [&|| Error::TimedOut("a route"), &|| of(TimedOut)];
    let (over, long) = (Duration::ZERO, Duration::from_secs(3600));
    for late in time_outs {
        let after_refusal = |timeout| verdict(timeout, [of(ConnectionRefused), late()]);
        assert_eq!(after_refusal(over), of(ConnectionRefused).to_string());
        assert_eq!(after_refusal(long), late().to_string());
        assert_eq!(verdict(over, [late()]), late().to_string());
    }
    let news = verdict(over, [of(ConnectionRefused), of(HostUnreachable)]);
    assert_eq!(news, of(HostUnreachable).to_string());
}
