//! Backups on their way out and in. A client may be on another machine, so the file travels over its connection.

use super::{Server, clock};
use crate::log;
use anyhow::{Context, ensure};
use scalebox_engine::{Engine, PeerId};
use scalebox_model::Text;
use scalebox_protocol::{Answer, FromServer, RefusalKind, Reply, RequestId, TRANSFER_BYTES, Transfer, private_file};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use tempfile::NamedTempFile;

pub(super) type Restore = (PeerId, RequestId, Arc<NamedTempFile>);

fn answer_of(result: anyhow::Result<Reply>) -> Answer {
    result.map_err(|error| RefusalKind::Invalid.because(format!("{error:#}")))
}

impl Server {
    pub(super) fn on_transfer(&mut self, peer: PeerId, id: RequestId, step: Transfer) {
        if let Some(result) = self.transfer(peer, id, step).transpose() {
            self.peers.send(peer, &FromServer::Answer(id, answer_of(result)));
        }
    }

    /// None if the answer comes later.
    fn transfer(&mut self, peer: PeerId, id: RequestId, step: Transfer) -> anyhow::Result<Option<Reply>> {
        let kept = &mut self.peers.get(peer).expect("it has just spoken").transfer;
        if matches!(step, Transfer::BackUp | Transfer::Upload { offset: 0, .. }) {
            let directory = crate::transfers_dir(&self.home);
            let file = std::fs::create_dir_all(&directory).and_then(|()| NamedTempFile::new_in(&directory));
            *kept = Some(Arc::new(file.with_context(|| format!("cannot write in {}", directory.display()))?));
        }
        let file = kept.clone().context("the connection to the server broke on the way; run the command again")?;
        match step {
            Transfer::BackUp => self.workers.back_up(peer, id, file),
            Transfer::Restore => self.restore = Some((peer, id, file)),
            Transfer::Download { offset } => {
                let left = file.as_file().metadata()?.len().saturating_sub(offset);
                let mut bytes = vec![0; TRANSFER_BYTES.min(left as usize)];
                file.as_file().read_exact_at(&mut bytes, offset)?;
                return Ok(Some(Reply::Bytes(Text(bytes))));
            }
            Transfer::Upload { offset, bytes } => {
                file.as_file().write_all_at(&bytes.0, offset).context("the server cannot keep the backup")?;
                return Ok(Some(Reply::Done));
            }
        }
        Ok(None)
    }

    /// The running engine no longer matches the store afterwards, so the server must start again.
    pub(super) fn restore(&mut self, (peer, id, file): Restore) {
        let answer = answer_of(self.replace_state(file.path()));
        self.peers.send(peer, &FromServer::Answer(id, answer));
        self.peers.flush();
    }

    fn replace_state(&mut self, backup: &std::path::Path) -> anyhow::Result<Reply> {
        let config = self.engine.config().clone();
        ensure!(config.server.unwritable.is_none(), "{}", config.server.unwritable.unwrap_or_default());
        self.commit()?;
        let mut store = self.instance.writer(self.term.as_ref().map(|term| term.observed.leader))?;
        store.restore(backup)?;
        let mut restored =
            Engine::load(Box::new(store), config, clock(self.clock_origin)).map_err(|(_, error)| error)?;
        restored.succeed(&self.engine)?;
        let kept = self.keep_present_state()?;
        restored.commit()?;
        log("the state has been restored from a backup");
        Ok(Reply::Text(kept))
    }

    fn keep_present_state(&self) -> anyhow::Result<String> {
        let path =
            self.home.0.join(format!("before-restore-{}.db", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3f")));
        let unkept = || format!("cannot keep the present state in {}", path.display());
        private_file().create_new(true).open(&path).with_context(unkept)?;
        let kept = self.instance.location.reader().and_then(|reader| reader.back_up(&path));
        kept.inspect_err(|_| drop(std::fs::remove_file(&path))).with_context(unkept)?;
        Ok(path.display().to_string())
    }
}
