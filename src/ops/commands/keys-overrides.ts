/** `keys free`, `keys mark-taken` and `keys mark-handled`. */
import { toMilliseconds } from '../../engine/duration.js'
import { messageOf } from '../../engine/events.js'
import type { KeyInfo } from '../../engine/key-info.js'
import { nameOf } from '../../engine/storage/store.js'
import { freeingAction, markingAction } from '../console/actions.js'
import { iso } from '../console/present.js'
import { pagesOf } from '../console/summary.js'
import { checkSignature } from '../keys/changes.js'
import type { Keys } from '../keys/keys.js'
import { inParallel } from '../keys/parallel.js'
import { counted, Progress } from './dialogue.js'
import { type Entry, runBatch } from './keys-batch.js'
import { readForgottenKeys } from './keys-file.js'
import {
  type Flags,
  filterOf,
  hasFilter,
  idOf,
  refuseFilters,
  reportChange,
  reportUnreadable,
  signatureOf,
} from './keys-flags.js'
import { SPELLING } from './keys-verdict.js'
import { wholeNumber } from './options.js'
import { printable } from './terminal.js'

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
  const { rows } = readForgottenKeys(fromCsv, tenant)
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
