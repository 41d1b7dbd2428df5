/**
 * The `keys` commands that change keys: `resolve`, `cancel`, `free`, `mark-taken`, `mark-handled`, `erase` and `erase-tenant`.
 */

import { messageOf } from '../../engine/events.js'
import type { KeyInfo } from '../../engine/key-info.js'
import { toMilliseconds } from '../../engine/options.js'
import { nameOf } from '../../engine/storage/store.js'
import { isOpen } from '../../model/record.js'
import { freeingAction, markingAction, type Ruling, verdictAction } from '../console/actions.js'
import { iso, resultLine } from '../console/present.js'
import { failureWarning, type Spelling, settleKey, whatFollows, whatFollowsCancel } from '../console/settle.js'
import { checkSignature } from '../keys/changes.js'
import { type KeyFilter, type Keys, type KeyVerdict, pagesOf, type TenantErasure } from '../keys/keys.js'
import { toTime } from '../keys/listing.js'
import { inParallel } from '../keys/parallel.js'
import { type Entry, runBatch, verdictEntry } from './keys-batch.js'
import { FILE_SPELLING, readForgottenKeys, readVerdicts } from './keys-file.js'
import {
  type Flags,
  filterOf,
  hasFilter,
  idOf,
  matching,
  refuseFilters,
  reportChange,
  reportUnreadable,
  SPELLING,
  signatureOf,
  verdictOf,
} from './keys-flags.js'
import { wholeNumber } from './options.js'
import { confirm, counted, Progress, printable, printableJson } from './terminal.js'

/** A file's time is read from a coarser clock than a key's. */
const FILE_TIME_SLACK_MS = 50

/** One key, the unknown keys that a filter matches, or the rows of a file. */
export async function resolve(keys: Keys, flags: Flags, key: string | undefined): Promise<void> {
  checkSignature(signatureOf(flags))
  if (key !== undefined) return resolveOne(keys, flags, key)
  const entries =
    flags.fromCsv === undefined
      ? await verdictsByFilter(keys, flags)
      : await verdictsFromFile(keys, flags, flags.fromCsv)
  await runBatch(keys, entries, flags)
}

async function resolveOne(keys: Keys, flags: Flags, key: string): Promise<void> {
  refuseFilters(flags, 'a KEY', ['all', 'fromCsv'])
  const verdict = verdictOf(flags)
  const { force, step, dryRun } = flags
  const options = { ...signatureOf(flags), force, step, dryRun }
  const id = await idOf(keys, flags, key)
  const warning = failureWarning(verdict)
  if (warning) console.error(warning)
  if (warning && !dryRun) await confirm('Store it all the same? It cannot be undone.', flags.yes)
  const change = await settleKey(keys, id, verdict, options, SPELLING)
  reportChange(change, flags, (settled) => whatFollows(settled, verdict.outcome, step), verdict)
  const result = dryRun && !flags.json && (await resultLine(verdict))
  if (result) console.log(printable(`The result: ${result}`))
}

async function verdictsByFilter(keys: Keys, flags: Flags): Promise<Entry[]> {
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

async function verdictsFromFile(keys: Keys, flags: Flags, file: string): Promise<Entry[]> {
  const verdictFlags = ['step', 'executed', 'notExecuted', 'valueFile', 'status', 'bodyFile', 'header'] as const
  refuseFilters(flags, '--from-csv, whose rows name the keys and their verdicts', ['all', ...verdictFlags])
  const { rows, undecided, savedAt } = await readVerdicts(file, flags.tenant)
  if (undecided > 0) console.error(`Passing over ${counted(undecided, 'row')} with no outcome.`)
  const askedAt = Date.now()
  const storeIsAheadMs = (await keys.now()) - askedAt
  const givenAt = savedAt === undefined ? undefined : savedAt + storeIsAheadMs + FILE_TIME_SLACK_MS
  const withFlag = (verdict: KeyVerdict): KeyVerdict =>
    flags.newId && verdict.outcome === 'not-executed' ? { ...verdict, newId: true } : verdict
  return rows.map(({ item, place, mayBeMangled }) => ({
    ...entryFor(keys, { ...item, verdict: withFlag(item.verdict), givenAt }, flags, FILE_SPELLING),
    place,
    mayBeMangled,
  }))
}

function entryFor(keys: Keys, ruling: Ruling, flags: Flags, spelling: Spelling): Entry {
  const action = verdictAction(keys, ruling, { ...signatureOf(flags), force: flags.force === true }, spelling)
  return verdictEntry(action, ruling)
}

export async function cancel(keys: Keys, flags: Flags, key = ''): Promise<void> {
  if (!flags.undo && !flags.noUndo) {
    throw new Error('Choose --undo, to undo the finished steps, or --no-undo, if it was put right by hand')
  }
  const options = { ...signatureOf(flags), undo: !flags.noUndo, dryRun: flags.dryRun }
  reportChange(await keys.cancel(await idOf(keys, flags, key), options, '--no-undo'), flags, whatFollowsCancel)
}

/** On some stores, the look for a tenant's keys reads many of the others'. */
const MOST_TENANTS_CHECKED = 20

export async function free(keys: Keys, flags: Flags, key: string | undefined): Promise<void> {
  const signature = checkSignature(signatureOf(flags))
  const status = flags.status === undefined ? undefined : wholeNumber('--status', flags.status, 400, 499)
  if (key !== undefined) {
    refuseFilters(flags, 'a KEY', [])
    const change = await keys.free(await idOf(keys, flags, key), { ...signature, status, dryRun: flags.dryRun })
    return reportChange(change, flags, () => 'Freed. The same request runs again, with the same operation id.')
  }
  if (status === undefined || !hasFilter(flags)) {
    throw new Error('Say which keys to free: a KEY, or --status N with a filter such as --since and --until')
  }
  const entries = new Map<string, Entry>()
  const progress = new Progress()
  const add = async (found: KeyInfo): Promise<void> => {
    if ((await statusOrNone(keys, found)) !== status) return
    const action = freeingAction(keys, found, { ...signature, status }, SPELLING)
    entries.set(nameOf(found), { action, effect: `freed from status ${status}` })
  }
  for await (const page of pagesOf(keys, { ...filterOf(flags), state: 'completed' })) {
    page.unreadable.forEach(reportUnreadable)
    await inParallel(page.keys, add)
    progress.show(`Found ${counted(entries.size)}`)
  }
  progress.end()
  await runBatch(keys, [...entries.values()], flags)
}

function statusOrNone(keys: Keys, found: KeyInfo): Promise<number | undefined> {
  return keys.status(found).catch((error) => {
    throw new Error(`key ${found.key}, tenant ${found.tenant}: ${messageOf(error)}\nNothing was changed.`)
  })
}

export async function markTaken(keys: Keys, flags: Flags, key: string | undefined): Promise<void> {
  const { fromCsv, tenant, dryRun } = flags
  const retention = flags.retention === undefined ? undefined : toMilliseconds('--retention', flags.retention)
  const options = { ...checkSignature(signatureOf(flags)), retention }
  if (key !== undefined && fromCsv === undefined) {
    if (tenant === undefined) throw new Error('Add --tenant, with the name that "keys list" shows for this caller')
    await warnOfStrangers(keys, [tenant])
    const change = await keys.markTaken({ tenant, key }, { ...options, dryRun })
    const follows = ({ expiresAt }: KeyInfo): string =>
      `Marked as taken. Every request with this key is refused until ${iso(expiresAt)}.`
    return reportChange(change, flags, follows)
  }
  if (key !== undefined || fromCsv === undefined) throw new Error('Give either a KEY or --from-csv FILE')
  const { rows } = await readForgottenKeys(fromCsv, tenant)
  await warnOfStrangers(keys, [...new Set(rows.map(({ item }) => item.tenant))])
  const entries = rows.map(({ item, place }) => ({
    action: markingAction(keys, item, options, SPELLING),
    effect: 'marked as taken',
    place,
  }))
  await runBatch(keys, entries, flags)
}

/** A key that is marked under a misspelt tenant protects nobody, and nothing else would say so. */
async function warnOfStrangers(keys: Keys, tenants: readonly string[]): Promise<void> {
  for (const tenant of tenants.slice(0, MOST_TENANTS_CHECKED)) {
    const page = await keys.list({ tenant, limit: 1 })
    if (page.keys.length > 0 || page.next !== undefined) continue
    console.error(printable(`unavez: the store has no key of the tenant ${tenant}. Check the name with "keys list".`))
  }
}

export async function markHandled(keys: Keys, flags: Flags, key = ''): Promise<void> {
  const change = await keys.markHandled(await idOf(keys, flags, key), signatureOf(flags))
  reportChange(change, flags, ({ state }) => `Marked as handled. The key stays ${state}.`)
}

const MOST_NAMES_SHOWN = 20

export async function erase(keys: Keys, flags: Flags, key = ''): Promise<void> {
  const change = await keys.erase(await idOf(keys, flags, key), signatureOf(flags))
  reportChange(change, flags, ({ state, steps, attempt, signals }) => {
    const erased = 'Erased the response and the labels. The key keeps its state.'
    if (signals.some(({ fate }) => fate === 'kept') && state === 'released')
      return `${erased} Its signal stays for a day, in case its operation comes.`
    if (!isOpen({ state }) || (steps.length === 0 && !attempt?.isDefined)) return erased
    const kept = attempt?.isDefined ? "input and its steps' values" : "steps' values"
    return `${erased} Its ${kept} stay until it completes, because it needs them to resume.`
  })
}

export async function eraseTenant(keys: Keys, flags: Flags, tenant = ''): Promise<void> {
  const planned = await eraseWithProgress(keys, flags, tenant, true)
  if (flags.dryRun) return reportErasure(planned, flags, 'would be erased')
  const show = flags.json ? console.error : console.log
  show(erasureText(planned, 'will be erased'))
  await confirm(printable(`Erase what the store has of the tenant ${tenant}? It cannot be undone.`), flags.yes)
  const erasure = await eraseWithProgress(keys, flags, tenant, false)
  reportErasure(erasure, flags, 'erased')
  if (erasure.running + erasure.resumable + erasure.unreadable > 0) process.exitCode = 1
}

async function eraseWithProgress(keys: Keys, flags: Flags, tenant: string, dryRun: boolean): Promise<TenantErasure> {
  const progress = new Progress()
  const onProgress = ({ read, erased }: TenantErasure): void =>
    progress.show(`Read ${counted(read)}, and ${dryRun ? 'found' : 'erased'} ${erased.toLocaleString('en')}`)
  return keys.eraseTenant(tenant, { ...signatureOf(flags), dryRun, onProgress }).finally(() => progress.end())
}

function reportErasure(erasure: TenantErasure, { json }: Flags, fate: string): void {
  console.log(json ? printableJson(erasure, 2) : erasureText(erasure, fate))
}

function erasureText({ names, erased, empty, running, resumable, unreadable }: TenantErasure, fate: string): string {
  if (names.length === 0) return 'The store has no key of this tenant. Check the name with "keys list".'
  const others = names.length > MOST_NAMES_SHOWN ? `, and ${names.length - MOST_NAMES_SHOWN} more` : ''
  const lines = [
    `${counted(erased)} ${fate}, under ${names.slice(0, MOST_NAMES_SHOWN).join(', ')}${others}. Each stays taken.`,
    empty > 0 && `${counted(empty)} with nothing to erase.`,
    running > 0 && `${counted(running)} still running: run this again once that work has ended.`,
    resumable > 0 &&
      `${counted(resumable)} half done, with steps' values, a signal or an input: run this again once finished.`,
    unreadable > 0 && `${counted(unreadable)} damaged, and left untouched.`,
  ]
  return lines
    .filter((line) => line !== false)
    .map(printable)
    .join('\n')
}
