//! A module's volumes, and where their sources are.

use crate::reader::Reader;
use crate::report::Span;
use crate::setting_table::DATA_ROOT;
use crate::yaml::Node;
use scalebox_model::{ClusterSpec, ImageKind, Launch, has_expressions};
use std::path::Path;

/// The module's cluster, and all that the file declares.
#[derive(Clone, Copy)]
pub(crate) struct Cluster<'a> {
    pub name: &'a str,
    pub declared: &'a [ClusterSpec],
}

pub(crate) fn read_volumes(reader: &mut Reader, cluster: Cluster, node: &Node) -> Vec<String> {
    let items = reader.list(node);
    let read = |item: &Node| {
        let volume = reader.text(item)?.trim();
        check_volume(reader, cluster, volume, item.at)
    };
    items.iter().filter_map(read).collect()
}

/// `SOURCE:TARGET[:OPTIONS]`, with an absolute source.
fn check_volume(reader: &mut Reader, cluster: Cluster, volume: &str, at: Span) -> Option<String> {
    let (source, rest) = volume.split_at(volume.find(':').unwrap_or(volume.len()));
    if source.is_empty() || !(rest.starts_with(":/") || rest.is_empty() && source.starts_with('/')) {
        reader.error(at, format!("`{volume}` is not a volume, SOURCE:/TARGET[:OPTIONS]"));
        return None;
    }
    let says_where = source.starts_with('/') || [".", "..", "~"].contains(&source.split('/').next().unwrap_or(source));
    let source = if says_where { Ok(reader.path_text(source)) } else { find_source(reader, cluster, source) };
    reader.check(at, source).map(|source| source + rest)
}

/// A bare name is beside the app file or under the cluster's data root. To guess would mount the wrong files.
fn find_source(reader: &mut Reader, cluster: Cluster, name: &str) -> Result<String, String> {
    let declared = cluster.declared.iter().find(|declared| declared.name == cluster.name);
    let root = declared.and_then(|declared| declared.parameters.get(DATA_ROOT[0]).cloned());
    let root = root.map_or_else(|| (reader.context.data_root)(cluster.name), Ok)?;
    let (beside, under) = (reader.path_text(name), Path::new(&root).join(name).to_string_lossy().into_owned());
    match [&beside, &under].map(|path| Path::new(path).canonicalize().ok()) {
        [None, None] => Err(format!(
            "the volume's source `{name}` is neither beside the app file nor under the data root {root}: make it, or \
             write `./{name}` or an absolute path"
        )),
        [Some(first), Some(second)] if first != second => Err(format!(
            "the volume's source `{name}` is both beside the app file and under the data root: write `./{name}` or \
             `{under}`"
        )),
        [Some(_), _] => Ok(beside),
        [None, Some(_)] => Ok(under),
    }
}

/// The stock image and the built-ins run no engine's command, so what it would mount must be among the volumes.
pub(crate) fn add_volumes_of_command(reader: &mut Reader, cluster: Cluster, launch: &mut Launch, at: Span) {
    let needs_no_engine = launch.image.as_deref().is_some_and(|image| ImageKind::of(image) != ImageKind::Other);
    let Some(command) = launch.command.as_ref().filter(|_| needs_no_engine) else { return };
    let words = shlex::split(command).unwrap_or_default();
    let Some(image_at) = words.iter().position(|word| word.contains("{{IMAGE}}")) else { return };
    for (word, next) in words[..image_at].iter().zip(&words[1..]) {
        let (option, value) = word.split_once('=').unwrap_or((word, next));
        let is_volume = ["-v", "--volume", "-B", "--bind"].contains(&option);
        if option == "--mount" || is_volume && (has_expressions(value) || value.contains(",/")) {
            reader
                .error(at, format!("this image needs no engine, so `{option} {value}` is not mounted: use `volumes`"));
        } else if is_volume {
            launch.volumes.extend(check_volume(reader, cluster, value, at));
        }
    }
}
