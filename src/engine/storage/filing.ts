/** Where a store files a record, so that it is found without reading the others. */
import { crc32 } from 'node:zlib'
import { uuidOf } from '../../model/bytes.js'
import { dueAt, queueOf } from '../../model/follow-up.js'
import { hasUnhandledContradiction, type KeyRecord, WHOLE } from '../../model/record.js'
import { tallyOf } from '../standing.js'
import { idsOf, plainId, type UsedId } from '../trail.js'
import { decodeRecord } from './codec.js'
import { isNoteTenant } from './notes.js'
import type { Due, Row, RowWrite } from './store.js'
import { isOrphan, needsRenewal, queueOfOrphans } from './upkeep.js'

const UUID_4 = /^[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}$/i

/** Other texts can have the same number, so whoever looks one up checks each record that it brings. */
export function lookupOf(text: string): number {
  if (!UUID_4.test(text)) return crc32(text.toLowerCase()) >>> 1
  // An operation id has its time in the first six of these digits. Any other such UUID has random ones.
  return Number.parseInt(text.slice(9, 13) + text.slice(15, 17) + text.slice(-2), 16) >>> 1
}

/** One spelling for an id in either case, with or without hyphens. A UUID gets the one that our own ids have. */
export function canonicalId(id: string): string {
  const plain = plainId(id)
  return /^[\da-f]{32}$/.test(plain) ? uuidOf(plain) : plain
}

/** For an operation id, a step's id or a reference. */
export function lookupOfId(id: string): number {
  return lookupOf(canonicalId(id))
}

export function lookupsOfIds(ids: readonly UsedId[]): number[] {
  const lookups: number[] = []
  for (const { id, reference } of ids) {
    lookups.push(lookupOf(id))
    if (reference) lookups.push(lookupOfId(reference))
  }
  return lookups
}

export const CONTRADICTED = lookupOf('\0contradicted')
export const UNKNOWN = lookupOf('\0unknown')
export const HAS_PARTS = lookupOf('\0has parts')

/** The items whose end this batch has yet to note. */
export function lookupOfItems(batchId: string): number {
  return lookupOf(`\0items ${batchId}`)
}

/**
 * A key has none in its first run, until it comes to a step. That spares each claim a write, and few keys are running,
 * so a search reads them all. Once it is filed it stays so, or a search could miss it as it moves.
 */
export function lookupsOf(record: KeyRecord): number[] | undefined {
  const hasSteps = record.trail.length > 0 || record.effects.some(({ name }) => name !== WHOLE)
  if (record.state === 'running' && !hasSteps && record.attempt?.startedAt === record.claimedAt) return undefined
  const lookups = record.hasOldStepIds ? lookupsOfIds(idsOf(record)) : lookupsOfRuns(record)
  for (const label of Object.values(record.labels)) lookups.push(lookupOf(label))
  for (const { id } of record.batches) lookups.push(lookupOfItems(id))
  if (hasUnhandledContradiction(record)) lookups.push(CONTRADICTED)
  if (record.state === 'unknown') lookups.push(UNKNOWN)
  if (needsRenewal(record)) lookups.push(HAS_PARTS)
  return lookups.length === 1 ? lookups : [...new Set(lookups)]
}

/** The same numbers as those of all its ids, since a step's id has that of its run. */
function lookupsOfRuns({ operationId, trail, effects }: KeyRecord): number[] {
  const lookups = [lookupOf(operationId)]
  for (const trace of trail) if (trace.operationId !== operationId) lookups.push(lookupOf(trace.operationId))
  for (const { reference } of [...trail, ...effects]) if (reference) lookups.push(lookupOfId(reference))
  return lookups
}

export function dueOf(record: KeyRecord, now: number): Due | undefined {
  if (record.state === 'unknown' && isOrphan(record)) return { queue: queueOfOrphans(record.service), inMs: 0 }
  const at = dueAt(record, now)
  if (at === undefined) return undefined
  // Each step renews a running key's lease. A poll passes over a key that is still running, and looks again for a second.
  return { queue: queueOf(record), inMs: Math.max(0, Math.ceil(at - now)), isRough: record.state === 'running' }
}

/** The write that gives this very row, with its revision and its times, and files it as its record asks. */
export function copyOf(row: Row, now: number): RowWrite {
  const { tenant, key, revision, open, body, claimedAt, writtenAt, expiresAt } = row
  const copy = { tenant, key, revision, open, body, claimedAt, writtenAt, lifetime: expiresAt - claimedAt }
  if (isNoteTenant(tenant)) return copy
  try {
    const record = decodeRecord(row)
    return { ...copy, tally: tallyOf(record), due: dueOf(record, now), lookups: lookupsOf(record) }
  } catch {
    // A damaged record keeps its key taken, wherever it is.
    return copy
  }
}
