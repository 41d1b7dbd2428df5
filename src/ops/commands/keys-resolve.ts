/** `keys resolve`: one key, the unknown keys that a filter matches, or the rows of a file. */
import { toMilliseconds } from '../../engine/duration.js'
import { nameOf } from '../../engine/storage/store.js'
import { type Ruling, verdictAction } from '../console/actions.js'
import { type Spelling, settleKey, whatFollows } from '../console/settle.js'
import { checkSignature } from '../keys/changes.js'
import { toTime } from '../keys/circumstances.js'
import type { KeyFilter, Keys } from '../keys/keys.js'
import { counted } from './dialogue.js'
import { type Entry, runBatch } from './keys-batch.js'
import { FILE_SPELLING, readVerdicts } from './keys-file.js'
import {
  type Flags,
  filterOf,
  hasFilter,
  idOf,
  matching,
  refuseFilters,
  reportChange,
  signatureOf,
} from './keys-flags.js'
import { SPELLING, verdictOf } from './keys-verdict.js'

/** A file's time is read from a coarser clock than a key's. */
const FILE_TIME_SLACK_MS = 50

export async function resolve(keys: Keys, flags: Flags, key: string | undefined): Promise<void> {
  checkSignature(signatureOf(flags))
  if (key !== undefined) return resolveOne(keys, flags, key)
  const entries = flags.fromCsv === undefined ? await byFilter(keys, flags) : await fromFile(keys, flags, flags.fromCsv)
  await runBatch(keys, entries, flags)
}

async function resolveOne(keys: Keys, flags: Flags, key: string): Promise<void> {
  refuseFilters(flags, 'a KEY', ['all', 'fromCsv'])
  const verdict = verdictOf(flags)
  const { force, step, dryRun } = flags
  const options = { ...signatureOf(flags), force, step, dryRun }
  const change = await settleKey(keys, await idOf(keys, flags, key), verdict, options, SPELLING)
  reportChange(change, flags, (settled) => whatFollows(settled, verdict.outcome, step))
}

async function byFilter(keys: Keys, flags: Flags): Promise<Entry[]> {
  if (!hasFilter(flags) && !flags.all) {
    throw new Error('Say which keys to settle: a KEY, --from-csv FILE, a filter such as --cause or --since, or --all')
  }
  const verdict = verdictOf(flags)
  const filter = filterOf(flags)
  const until = await endOfPeriod(keys, filter)
  const entries = new Map<string, Entry>()
  for await (const { tenant, key } of matching(keys, { ...filter, state: 'unknown' })) {
    // The attempt is not named: the person has looked into an outage, and not into what this listing has just found.
    const ruling = { tenant, key, verdict, step: flags.step, until }
    entries.set(nameOf(ruling), entryFor(keys, ruling, flags, SPELLING))
  }
  return [...entries.values()]
}

async function endOfPeriod(keys: Keys, { until, olderThan }: KeyFilter): Promise<number> {
  return Math.min(
    until === undefined ? Infinity : toTime('--until', until),
    olderThan === undefined ? Infinity : (await keys.now()) - toMilliseconds('--older-than', olderThan, 0),
  )
}

async function fromFile(keys: Keys, flags: Flags, file: string): Promise<Entry[]> {
  const verdictFlags = ['step', 'executed', 'notExecuted', 'valueFile', 'status', 'bodyFile', 'header'] as const
  refuseFilters(flags, '--from-csv, whose rows name the keys and their verdicts', ['all', ...verdictFlags])
  const { rows, undecided, savedAt } = readVerdicts(file, flags.tenant)
  if (undecided > 0) console.error(`Passing over ${counted(undecided, 'row')} with no outcome.`)
  const askedAt = Date.now()
  const storeIsAheadMs = (await keys.now()) - askedAt
  const givenAt = savedAt === undefined ? undefined : savedAt + storeIsAheadMs + FILE_TIME_SLACK_MS
  return rows.map(({ item, place, mayBeMangled }) => ({
    ...entryFor(keys, { ...item, givenAt }, flags, FILE_SPELLING),
    place,
    mayBeMangled,
  }))
}

function entryFor(keys: Keys, ruling: Ruling, flags: Flags, spelling: Spelling): Entry {
  const { verdict } = ruling
  const action = verdictAction(keys, ruling, { ...signatureOf(flags), force: flags.force === true }, spelling)
  const status = 'response' in verdict ? ` with status ${verdict.response.status}` : ''
  return { action, effect: `settled as ${verdict.outcome.replace('-', ' ')}${status}` }
}
