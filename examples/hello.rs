//! One call between two processes.

use std::{env, error::Error, future::pending, net::TcpListener, process::Command};

use rdma_kit::rpc::{Endpoint, Method};

const GREET: Method<String, String> = Method::new("greet");

fn main() -> Result<(), Box<dyn Error>> {
    match &Vec::from_iter(env::args().skip(1))[..] {
        [role, address] if role == "--listen" => serve(address),
        [role, address] if role == "--connect" => greet(address),
        [] => {
            let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
            let mut server = Command::new(env::current_exe()?);
            let mut server = server.args(["--listen", &address]).spawn()?;
            greet(&address).and(server.kill().map_err(Into::into))
        }
        _ => Err("usage: hello [--listen ADDR | --connect ADDR]".into()),
    }
}

fn serve(address: &str) -> Result<(), Box<dyn Error>> {
    let server = Endpoint::builder().serve(GREET, async |name| format!("hello, {}", *name));
    server.listen(address)?.block_on(pending())?
}

fn greet(address: &str) -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::builder().build()?;
    let session = endpoint.block_on(endpoint.connect(address))??;
    let greeting = endpoint.block_on(session.call(GREET, "world"))??;
    assert_eq!(greeting, "hello, world");
    println!("{greeting}");
    Ok(())
}
