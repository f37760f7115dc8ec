//! How the user's own `ssh` is run with nobody at hand.

/// No password is asked for, a host that has gone is noticed, and what the user's configuration says for interactive
/// use is undone. An older ssh lacks some of these.
pub const SSH_OPTIONS: [&str; 10] = [
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=15",
    "-oServerAliveInterval=15",
    "-oClearAllForwardings=yes",
    "-oIgnoreUnknown=*",
    "-oRemoteCommand=none",
    "-oSessionType=default",
    "-oStdinNull=no",
    "-oForkAfterAuthentication=no",
];
