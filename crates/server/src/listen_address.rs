//! Where a server listens. One that restarts after a crash takes its predecessor's address, so that agents find it.

use crate::{Options, log};
use anyhow::Context;
use scalebox_protocol::{Home, replace_file};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

/// Holds the address and the host timeout of the last server, if it listened.
fn record(home: &Home) -> PathBuf {
    home.0.join("listen")
}

pub(crate) fn open(options: &mut Options) -> anyhow::Result<Option<TcpListener>> {
    let bind = |address| TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"));
    let has_crashed = options.background && !options.home.stopped_marker().exists();
    match recall(&options.home).filter(|_| has_crashed) {
        Some((address, host_timeout)) => {
            options.host_timeout = host_timeout;
            Ok(bind(address).map_err(|error| log(format!("{error:#}"))).ok())
        }
        None => options.listen.map(bind).transpose(),
    }
}

pub(crate) fn remember(options: &Options, listener: Option<&TcpListener>) -> std::io::Result<()> {
    let Some(listener) = listener else {
        let _there_may_be_none = std::fs::remove_file(record(&options.home));
        return Ok(());
    };
    replace_file(&record(&options.home), &format!("{} {}", listener.local_addr()?, options.host_timeout.as_micros()))
}

fn recall(home: &Home) -> Option<(SocketAddr, Duration)> {
    let text = std::fs::read_to_string(record(home)).ok()?;
    let (address, host_timeout) = text.split_once(' ')?;
    Some((address.parse().ok()?, Duration::from_micros(host_timeout.parse().ok()?)))
}
