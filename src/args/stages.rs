//! The flags that arrange a command's workers into stages and replicas.

use clap::{Args, ValueEnum};

use super::values;

pub const TENSOR_PARALLEL: &str = "a model is split over GPUs by layers, not by tensors: use --device cuda:0,cuda:1 \
                                   --pipeline-parallel-size 2, which docs/multi-gpu.md explains";

#[derive(Args)]
#[command(next_help_heading = "Several devices")]
pub struct SplitFlags {
    /// How many workers split the model by layers. With more devices than that, they form replicas
    #[arg(long, default_value_t = 1, value_name = "STAGES", value_parser = values::within(1..=256))]
    pub pipeline_parallel_size: u32,
    /// How many layers each stage runs, such as 24,16 [default: by the devices' free memory]
    #[arg(long, value_name = "LAYERS", value_delimiter = ',', value_parser = values::count)]
    #[arg(action = clap::ArgAction::Set)]
    pub layer_split: Vec<u32>,
    /// How stages on one host pass a step: auto takes shared memory, grpc always the stream
    #[arg(long, default_value = "auto", value_name = "WAY")]
    pub stage_transport: Transport,
    /// Whether this machine's workers of one model keep one copy of its weights in host memory
    #[arg(long, default_value = "auto", value_name = "WHEN")]
    pub share_weights: Sharing,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Transport {
    Auto,
    Grpc,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Sharing {
    Auto,
    On,
    Off,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Stages on several hosts")]
pub struct StageFlags {
    /// The stage that the first --device runs, from 1; by-id takes it from the number that ends --worker-id
    #[arg(long, value_name = "N|by-id", value_parser = stage)]
    pub pipeline_stage: Option<StageChoice>,
    /// The name that all stages of one replica give [default: group-0 with --pipeline-stage]
    #[arg(long, value_name = "NAME", value_parser = values::word)]
    pub group: Option<String>,
    /// The name or address at which other stages reach this one [default: --host, or this machine's address]
    #[arg(long, value_name = "HOST", value_parser = host)]
    pub advertise_host: Option<String>,
}

#[derive(Debug, Clone, Copy)]
pub enum StageChoice {
    /// From 0.
    Index(usize),
    ById,
}

fn stage(text: &str) -> Result<StageChoice, &'static str> {
    let index = values::count(text).map(|number| StageChoice::Index(number as usize - 1));
    if text == "by-id" { Ok(StageChoice::ById) } else { index.map_err(|_| "give a stage's number, from 1, or by-id") }
}

/// As it stands before a port.
fn host(text: &str) -> Result<String, &'static str> {
    match text.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Err("give an address that others can dial"),
        Ok(ip) if ip.is_ipv6() => Ok(format!("[{ip}]")),
        _ if text.contains([':', '[', ']']) || values::address(&format!("{text}:1")).is_err() => {
            Err("give a host's name or address, with no port")
        }
        _ => Ok(text.into()),
    }
}

/// A stage's group, and its index there.
pub type StagePosition = (String, usize);

impl SplitFlags {
    pub fn stages(&self) -> usize {
        self.pipeline_parallel_size as usize
    }

    /// Private memory is never slower, so a replica that is known to be alone keeps to that.
    pub fn shares(&self, replicas: usize, has_neighbours: bool) -> bool {
        let may_gain = replicas > 1 || has_neighbours && cfg!(target_os = "linux");
        self.share_weights == Sharing::On || self.share_weights == Sharing::Auto && may_gain
    }

    /// The place of each of a command's workers, or `None` for each if the model is not split. `id` is the command's
    /// `--worker-id`, and groups that have no name are numbered after `prefix`.
    pub fn places(
        &self,
        devices: usize,
        own: &StageFlags,
        id: Option<&str>,
        prefix: &str,
    ) -> Result<Vec<Option<StagePosition>>, String> {
        let (stages, split) = (self.stages(), self.layer_split.len());
        if stages == 1 {
            let given = [
                ("layer-split", split > 0),
                ("pipeline-stage", own.pipeline_stage.is_some()),
                ("group", own.group.is_some()),
            ];
            return match given.into_iter().find(|&(_, given)| given) {
                Some((flag, _)) => Err(format!("--{flag} needs a --pipeline-parallel-size of 2 or more")),
                None => Ok(vec![None; devices]),
            };
        }
        if split != 0 && split != stages {
            return Err(format!(
                "--layer-split must give a number of layers for each of {stages} stages, not for {split}"
            ));
        }
        let (first, prefix) = match own.pipeline_stage {
            None if devices.is_multiple_of(stages) => (0, prefix.to_owned()),
            None => {
                return Err(format!(
                    "--pipeline-parallel-size {stages} needs a multiple of {stages} entries in --device, not {devices}; \
                     a device may be listed twice, and `spillway worker --pipeline-stage` runs some stages only"
                ));
            }
            Some(StageChoice::Index(index)) if index + devices <= stages => (index, String::new()),
            Some(StageChoice::Index(index)) => {
                return Err(format!(
                    "--pipeline-stage and --device come to stage {}, but there are {stages}",
                    index + devices
                ));
            }
            Some(StageChoice::ById) => {
                let numbered = id.and_then(|id| id.rsplit_once('-'));
                let (stem, number) = numbered
                    .and_then(|(stem, number)| Some((stem, number.parse::<u32>().ok()?)))
                    .ok_or("--pipeline-stage by-id needs a --worker-id that ends in a number, such as gpu-0")?;
                (number as usize * devices, format!("{stem}-"))
            }
        };
        let is_one = first + devices <= stages && !matches!(own.pipeline_stage, Some(StageChoice::ById));
        let name = |number: usize| match &own.group {
            Some(name) if is_one => name.clone(),
            Some(name) => format!("{name}-{number}"),
            None => format!("{prefix}group-{number}"),
        };
        Ok((first..first + devices).map(|rank| Some((name(rank / stages), rank % stages))).collect())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::args::{Cli, Command};

    fn places(flags: &str) -> Result<String, String> {
        let line = format!("spillway worker --pipeline-parallel-size {flags}");
        let cli = Cli::try_parse_from(line.split(' ')).map_err(|error| error.to_string())?;
        let Command::Worker(it) = cli.command else { unreachable!() };
        let places =
            it.split.places(it.device.len(), &it.stage, it.worker_id.as_deref(), "own-")?.into_iter().flatten();
        Ok(places.map(|(group, index)| format!("{group}/{index}")).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn devices_fill_groups_in_order() {
        let cases = [
            ("1 --device cpu,cpu", ""),
            ("2 --device cpu,cpu,cpu,cpu", "own-group-0/0 own-group-0/1 own-group-1/0 own-group-1/1"),
            ("2 --device cpu,cpu --group g --layer-split 1,2", "g/0 g/1"),
            ("2 --device cpu,cpu,cpu,cpu --group g", "g-0/0 g-0/1 g-1/0 g-1/1"),
            ("3 --pipeline-stage 3", "group-0/2"),
            ("3 --pipeline-stage 2 --device cpu,cpu --group g", "g/1 g/2"),
            ("2 --pipeline-stage by-id --worker-id a-b-3", "a-b-group-1/1"),
            ("4 --pipeline-stage by-id --worker-id a-3 --device cpu,cpu", "a-group-1/2 a-group-1/3"),
        ];
        for (flags, wanted) in cases {
            assert_eq!(places(flags).as_deref(), Ok(wanted), "{flags}");
        }
    }

    #[test]
    fn a_split_that_cannot_be_names_its_flag() {
        let cases = [
            ("0", "--pipeline-parallel-size"),
            ("1 --layer-split 4", "--layer-split needs"),
            ("1 --group g", "--group needs"),
            ("2", "multiple of 2 entries in --device, not 1"),
            ("2 --device cpu,cpu --layer-split 4", "each of 2 stages, not for 1"),
            ("2 --device cpu,cpu --layer-split 4,0", "--layer-split"),
            ("2 --pipeline-stage 0", "--pipeline-stage"),
            ("2 --pipeline-stage 2 --device cpu,cpu", "come to stage 3"),
            ("2 --pipeline-stage by-id --worker-id a", "ends in a number"),
            ("2 --pipeline-stage 1 --advertise-host a:1", "with no port"),
            ("2 --pipeline-stage 1 --advertise-host ::", "others can dial"),
        ];
        for (flags, words) in cases {
            assert!(places(flags).is_err_and(|error| error.contains(words)), "{flags}: {:?}", places(flags));
        }
    }
}
