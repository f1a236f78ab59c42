use std::io::ErrorKind::{ConnectionRefused, HostUnreachable, TimedOut};
use std::net::TcpListener;

use super::*;

/// A dial whose attempts have had these failures.
fn after(timeout: Duration, failures: impl IntoIterator<Item = Error>) -> Connector {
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
    connector
}

fn verdict(timeout: Duration, failures: impl IntoIterator<Item = Error>) -> String {
    after(timeout, failures).take_failure().to_string()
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

#[test]
fn a_request_unanswered_at_the_deadline_is_news_only_where_it_shows_a_listener() {
    let refused = || Error::io("connect", ConnectionRefused);
    let silence = |handshake, timeout, has_asked| {
        let mut connector = after(timeout, [refused()]);
        connector.dial.handshake = handshake;
        connector.note_silence(([127, 0, 0, 1], 1).into(), has_asked);
        connector.take_failure().to_string()
    };
    let (refusal, unanswered) = (refused().to_string(), "the peer to answer the handshake");
    assert!(silence(Handshake::Tcp, Duration::ZERO, true).contains(unanswered));
    assert_eq!(silence(Handshake::Tcp, Duration::ZERO, false), refusal);
    #[cfg(feature = "cm")]
    {
        assert_eq!(silence(Handshake::Cm, Duration::ZERO, true), refusal);
        assert!(silence(Handshake::Cm, Duration::from_secs(3600), true).contains(unanswered));
    }
}
