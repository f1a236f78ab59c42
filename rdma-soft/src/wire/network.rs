//! How contexts find each other. Each listens on an abstract socket, which leaves no file behind,
//! and the high bits of a QP number say which.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Link;
use crate::{Result, host, require};

/// The low bits of a QP number, which count within a context.
pub(crate) const QP_INDEX_BITS: u32 = 12;

/// Node 0 would give the special QPs 0 and 1, and the last node the multicast QP.
const NODES: u32 = (1 << (24 - QP_INDEX_BITS)) - 2;

/// Changes with the format of anything that is shared.
const MAGIC: [u8; 8] = *b"rdmasof1";

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// What a requester says as it hands over a link.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Hello {
    pub source: u32,
    pub destination: u32,
    pub transport: u32,
    pub psn: u32,
    pub rnr_retry: u32,
    /// The number of the first request. It is random, so that an acknowledgement meant for an
    /// earlier link is out of range.
    pub first_request: u32,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    hello: Hello,
}

/// What a readable descriptor stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Alarm,
    Listener,
    /// An accepted socket that has not yet said hello.
    Stranger(RawFd),
    Link {
        qp_num: u32,
        socket: RawFd,
    },
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        let (owner, socket) = match token {
            Token::Alarm => (0, 0),
            Token::Listener => (1, 0),
            Token::Stranger(socket) => (2, socket),
            Token::Link { qp_num, socket } => (qp_num, socket),
        };
        Self::new_u64(u64::from(owner) << 32 | socket as u64)
    }
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        let socket = data.u64() as RawFd;
        match (data.u64() >> 32) as u32 {
            0 => Self::Alarm,
            1 => Self::Listener,
            2 => Self::Stranger(socket),
            qp_num => Self::Link { qp_num, socket },
        }
    }
}

/// A context's place among the others.
#[derive(Debug)]
pub(crate) struct Network {
    node: u32,
    listener: OwnedFd,
    strangers: Vec<OwnedFd>,
    poller: Arc<OwnedFd>,
}

impl Network {
    pub fn join(poller: Arc<OwnedFd>) -> Result<Self> {
        let listener = socket()?;
        // A random start makes it unlikely that a dead process's numbers soon return.
        let start = host::random() % NODES;
        for node in (0..NODES).map(|step| (start + step) % NODES + 1) {
            match net::bind(&listener, &address(node)?) {
                Err(Errno::ADDRINUSE) => continue,
                bound => bound?,
            }
            net::listen(&listener, 4096)?;
            // Edge-triggered, so that running out of descriptors does not make the agent spin.
            epoll::add(
                &*poller,
                &listener,
                Token::Listener.into(),
                EventFlags::IN | EventFlags::ET,
            )?;
            return Ok(Self {
                node,
                listener,
                strangers: Vec::new(),
                poller,
            });
        }
        Err(Errno::ADDRINUSE)
    }

    pub fn qp_num(&self, index: u32) -> u32 {
        self.node << QP_INDEX_BITS | index
    }

    /// Opens a link. It waits for nothing, so the peer may be frozen.
    pub fn connect(&self, hello: Hello) -> Result<Link> {
        let socket = socket()?;
        net::connect(&socket, &address(hello.destination >> QP_INDEX_BITS)?)?;
        check_user(&socket).inspect_err(|_| {
            host::explain(
                "the peer belongs to another user; soft0 connects only one user's processes",
            );
        })?;
        let file = Link::create_file()?;
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let greeting = Greeting {
            magic: MAGIC,
            hello,
        };
        net::sendmsg(
            &socket,
            &[IoSlice::new(greeting.as_bytes())],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        let token = Token::Link {
            qp_num: hello.source,
            socket: socket.as_raw_fd(),
        };
        epoll::add(&*self.poller, &socket, token.into(), EventFlags::IN)?;
        Link::new(&file, true, socket, self.poller.clone())
    }

    /// Accepts every waiting connection of this user. Gives `false` if some had to be left.
    pub fn accept(&mut self) -> bool {
        loop {
            let socket = match net::accept_with(&self.listener, SOCKET_FLAGS) {
                Ok(socket) => socket,
                Err(error) => return error == Errno::AGAIN,
            };
            let token = Token::Stranger(socket.as_raw_fd());
            if check_user(&socket).is_ok()
                && epoll::add(&*self.poller, &socket, token.into(), EventFlags::IN).is_ok()
            {
                self.strangers.push(socket);
            }
        }
    }

    /// Reads the hello of a stranger that has become readable. A bad one ends the connection.
    pub fn greet(&mut self, stranger: RawFd) -> Result<(Hello, Link)> {
        let position = self
            .strangers
            .iter()
            .position(|socket| socket.as_raw_fd() == stranger);
        let socket = self.strangers.swap_remove(position.ok_or(Errno::NOENT)?);
        epoll::delete(&*self.poller, &socket)?;
        let mut greeting = Greeting::new_zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(greeting.as_mut_bytes())];
        let received = net::recvmsg(&socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let Greeting { magic, hello } = greeting;
        let well_formed = received.bytes == size_of::<Greeting>() && magic == MAGIC;
        require(
            well_formed && hello.destination >> QP_INDEX_BITS == self.node,
            Errno::PROTO,
        )?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let file = file.ok_or(Errno::PROTO)?;
        let token = Token::Link {
            qp_num: hello.destination,
            socket: stranger,
        };
        epoll::add(&*self.poller, &socket, token.into(), EventFlags::IN)?;
        Ok((hello, Link::new(&file, false, socket, self.poller.clone())?))
    }
}

#[cfg(any(test, fuzzing))]
impl Network {
    /// Takes a link that is already waiting.
    pub fn next_link(&mut self) -> (Hello, Link) {
        assert!(self.accept());
        self.greet(self.strangers[0].as_raw_fd()).unwrap()
    }
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)
}

fn address(node: u32) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("rdma-soft/{node}").as_bytes())
}

fn check_user(socket: &OwnedFd) -> Result<()> {
    require(
        net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid(),
        Errno::ACCESS,
    )
}
