import { current } from '../../model/claims.js'
import { isUnstarted, type KeyRecord, type Snapshot } from '../../model/record.js'
import { sentKeyOf } from '../storage/markers.js'
import type { Records } from '../storage/records.js'
import type { KeyId } from '../storage/store.js'
import { type Alias, isSameRequest, preparation, type WorkRequest } from './request.js'
import type { Service } from './service.js'

/** The key that answers a request: its own under another of its tenant's names, or one that holds its unique value. */
export interface Twin {
  readonly kind: 'twin'
  readonly alias: Alias
  readonly seen: Snapshot
}

/**
 * Looks for the key under each alias. The request's `own` claim must be written first: then of two requests that race
 * under two names, at least one sees the other. A process can die between its claim and this look, so every attempt
 * looks, until a step proves that one has.
 */
export function findTwin(
  records: Records,
  service: Service,
  request: WorkRequest,
  own: KeyRecord,
  aliases: readonly Alias[],
): Promise<Twin | undefined> {
  const isTwin = (record: KeyRecord, { isSameAccount }: Alias): boolean =>
    (goesFirst(record, own) && (isSameAccount || isSameRequest(request, record))) ||
    (hasOlderId(record, own) && isSameRequest(request, record))
  return findUnder(records, service, request, aliases, isTwin)
}

/**
 * For a request that found a different one under its own name. That one may have come second, and be about to give way,
 * so "this key is reused" is true only if no other name has this very request.
 */
export function findOriginal(
  records: Records,
  service: Service,
  request: WorkRequest,
  aliases: readonly Alias[],
): Promise<Twin | undefined> {
  const isOriginal = (record: KeyRecord): boolean =>
    (record.state !== 'released' || record.pinned) && isSameRequest(request, record)
  return findUnder(records, service, request, aliases, isOriginal)
}

async function findUnder(
  records: Records,
  service: Service,
  request: WorkRequest,
  aliases: readonly Alias[],
  isWanted: (record: KeyRecord, alias: Alias) => boolean,
): Promise<Twin | undefined> {
  const found = await Promise.all(
    aliases.map(async (alias) => ({
      kind: 'twin' as const,
      alias,
      seen: await readFenced(records, { tenant: alias.tenant, key: request.key }),
    })),
  )
  if (request.prepareFor) for (const { seen } of found) await preparation(request, current(seen))
  return found.find(({ alias, seen }) => {
    const record = current(seen)
    if (!record || service.disowns(record)) return false
    // Version 0.1.0 did not store its naming, so any of its records may be this caller's.
    return (!record.rules || record.rules.naming === alias.naming) && isWanted(record, alias)
  })
}

/** A claim that takes over nothing: its key was neither held nor pinned. */
function isNew({ pinned, attempt }: KeyRecord): boolean {
  return !pinned && !attempt?.continues
}

/** Whether `own` must give way. If each of two idle records gave way to the other, their key would never run. */
function goesFirst(other: KeyRecord, own: KeyRecord): boolean {
  // A key that a verdict freed keeps its operation id. Of two, the older is the one that a provider may know.
  if (other.state === 'released') return other.pinned && (isNew(own) || other.claimedAt < own.claimedAt)
  // The other will look before it starts its first step, and find this one.
  return isNew(own) || other.state === 'running' || !isUnstarted(other)
}

/** A released request keeps its operation id under any name, because a provider may know that id. */
function hasOlderId(other: KeyRecord, own: KeyRecord): boolean {
  return isNew(own) && other.state === 'released' && other.keepsId && other.claimedAt < own.claimedAt
}

/**
 * Whether the twin makes a defined operation's own record needless. One of the two must keep the input: a twin that is
 * released has none, and one that has not started may be giving way too.
 */
export function supersedes({ seen: { record } }: Twin, request: WorkRequest): boolean {
  return !record || !isSameRequest(request, record) || (record.state !== 'released' && !isUnstarted(record))
}

/**
 * Reads the key under another name. A lapsed lease frees a transaction, or a run with steps, only once that is written
 * down: until then its owner may wake and go on.
 */
export async function readFenced(records: Records, id: KeyId): Promise<Snapshot> {
  return records.update(await records.read(id), (seen) => {
    const record = current(seen)
    const hasLapsed = seen.record?.state === 'running' && record?.state !== 'running'
    return hasLapsed && (record?.state !== 'unknown' || record.attempt?.terms.resumable) ? record : undefined
  })
}

/** The request, sent to where its twin is. The name that it came with is now one of its aliases. */
export function redirect(request: WorkRequest, { alias: { tenant, naming }, seen }: Twin): WorkRequest {
  const key = seen.record?.key ?? request.key
  const own: Alias = { tenant: request.tenant, naming: request.rules?.naming ?? '', isSameAccount: true }
  return {
    ...request,
    ...(key !== request.key && { key, sentKey: sentKeyOf(key) }),
    tenant,
    rules: { ignore: [], ...request.rules, naming },
    aliasesUnder: (namings) =>
      [own, ...(request.aliasesUnder?.(namings) ?? [])].filter((other) => other.tenant !== tenant),
  }
}
