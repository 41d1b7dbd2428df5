/** From a request's headers and bytes to its tenant, key and fingerprint. */
import { parseItem } from 'structured-headers'
import type { WorkRequest } from '../engine/claiming/request.js'
import { aliasesOf, storedTenant } from '../engine/claiming/tenant-names.js'
import { type Finding, kindOf, messageOf } from '../engine/events.js'
import { type LabelsInput, toLabels } from '../engine/options.js'
import { isStorableName, type KeyId } from '../engine/storage/store.js'
import { NestingError } from '../fingerprint/canonical.js'
import { fieldIn } from '../fingerprint/fields.js'
import { hasSameFields } from '../fingerprint/ignored.js'
import { atOnce, type Pace, type Paced } from '../fingerprint/paced.js'
import { type Body, fingerprinter, type HashedRequest, headersText } from '../fingerprint/request.js'
import type { Rules } from '../model/record.js'
import { bodyUnder, ignoredUnder } from '../upgrade/fingerprints.js'
import { REFUSALS, type Refusal } from './answer/refusals.js'
import { codingsIn, decodeWithin } from './codings.js'
import type { Exchange } from './exchange.js'
import { type MakeRoom, SMALL_BYTES } from './memory/collector.js'
import { keyOfPath, respelled } from './path-key.js'
import type { RoutePolicy } from './policy.js'
import type { Profile } from './profiles.js'
import { type BodyReading, namesOf } from './request.js'
import { uniqueOf } from './unique-value.js'

export type Labeller = (body: Body, pace: Pace) => LabelsInput | undefined | Promise<LabelsInput | undefined>

/** A request whose key can be claimed. */
export interface ParsedRequest extends WorkRequest {
  /** Of the decoded body, or as near as can be told for one that a parser has read. */
  readonly size: number
}

/** Why a request's key cannot be claimed. What that leads to depends on the mode. */
export interface Flaw {
  readonly refusal: Refusal
  readonly finding: Finding
  readonly id?: KeyId | undefined
}

/** The usual body is small, plain and already here, so this waits only for what is not ready. */
export async function parse(exchange: Exchange, labels: Labeller | undefined): Promise<ParsedRequest | Flaw> {
  const { request, caller, tenantName, mode, room, header } = exchange
  const { policy, engine } = exchange.parts
  const { profile, keyField, rules } = policy
  const { requestBytes, jsonDepth } = engine.limits

  // The headers. Outside `enforce`, a request with no key needs no tenant.
  const tenant = tenantName === undefined ? undefined : storedTenant(tenantName, policy.naming, header)
  const { method, url, speller } = request
  const spelledKey = speller ? speller(url) : header(policy.keyHeader)
  if (tenant === undefined && (mode === 'enforce' || spelledKey !== undefined)) return NO_TENANT
  if (spelledKey === undefined && keyField === undefined) return noKey(policy)
  let key = spelledKey === undefined ? undefined : speller ? keyOfPath(spelledKey) : parseKey(profile, spelledKey)
  if (spelledKey !== undefined && key === undefined) return badKey(REFUSALS.keyInvalid(profile))

  // The body. In observe mode it goes on to the handler with no room too, so it waits for none.
  const declared = Number(header('content-length')) || 0
  if (declared > requestBytes) return badBody(exchange, 'too-large', tenant, key)
  const runsAnyway = mode === 'observe'
  const makeRoom: MakeRoom = (bytes) => room.growRequest(bytes, !runsAnyway)
  const admitted = room.admitRequest(declared, !runsAnyway)
  const reading = admitted === true || (await admitted) ? request.body(requestBytes, makeRoom, runsAnyway) : 'busy'
  const sent = reading instanceof Promise ? await reading : reading
  if (typeof sent === 'string') return badBody(exchange, sent, tenant, key)
  let body = sent
  if (sent instanceof Uint8Array) {
    if (sent.length > requestBytes) return badBody(exchange, 'too-large', tenant, key)
    const codings = codingsIn(header('content-encoding'))
    const decoded = codings.length > 0 ? await decodeWithin(sent, codings, requestBytes, makeRoom) : undefined
    if (typeof decoded === 'string') return badBody(exchange, decoded, tenant, key)
    room.keepRequest(sent.length + (decoded?.length ?? 0))
    // A body that does not decode is compared as it came.
    body = decoded ?? sent
  }
  const size = body instanceof Uint8Array ? body.length : Math.max(declared, SMALL_BYTES)
  const pace: Pace = (work) => room.pace(size, work)
  const contentType = header('content-type')

  // A key in the body.
  if (keyField !== undefined) {
    const field = await pace(fieldIn(body, contentType, keyField))
    if (field === null || (field !== undefined && !isKey(profile, field))) {
      return badKey(REFUSALS.keyFieldInvalid(profile, keyField))
    }
    // Either of two keys could be the one that an earlier try was stored under.
    if (field !== undefined && key !== undefined && field !== key) return badKey(REFUSALS.twoKeys(profile, keyField))
    key ??= field
  }
  if (key === undefined) return noKey(policy)
  if (tenantName === undefined || tenant === undefined) return NO_TENANT

  // The fingerprint.
  const hashed = {
    method,
    url: speller ? respelled(speller, url) : url,
    contentType,
    body,
    headers: headersText(rules, header),
  }
  try {
    const compared = pace(fingerprinter(hashed, { maxDepth: jsonDepth, ignored: policy.ignored }))
    const at = compared instanceof Promise ? await compared : compared
    const atAnySpelling = speller && ((other: string): string => at(respelled(speller, other)))
    exchange.fingerprintAt = atAnySpelling ?? at
  } catch (error) {
    if (!(error instanceof NestingError)) throw error
    return { refusal: REFUSALS.tooDeep(jsonDepth), finding: 'tooLarge', id: { tenant, key } }
  }

  const unique = policy.unique === undefined ? undefined : await uniqueOf(exchange, body, pace)
  if (typeof unique === 'object') return badKey(unique)

  let former: FormerFingerprints | undefined
  const formerUnder = (others: Rules | undefined): Paced<string[]> => {
    former ??= new FormerFingerprints(exchange, hashed, sent)
    return former.under(others)
  }
  const parsed: ParsedRequest = {
    tenant,
    key,
    size,
    fingerprint: exchange.fingerprintAt(url),
    rules,
    unique,
    fingerprintsUnder: (others) => atOnce(formerUnder(others)),
    prepareFor: size < SMALL_BYTES ? undefined : async (others) => void (await pace(formerUnder(others))),
    aliasesUnder: (namings) =>
      aliasesOf(namesOf(tenantName, caller), policy.naming, [...policy.nearNamings, ...namings], header),
    afterClaim: request.afterClaim,
    route: exchange.route,
    methodAndPath: methodAndPath(method, url),
    mayClaim: request.insteadOfClaim === undefined,
    waitedMs: 0,
    labels: toLabels(labels && (await labels(body, pace))),
    wait: profile.waits,
    terms: policy.terms,
  }
  exchange.id = { tenant, key }
  return parsed
}

/** For observe mode, in which nothing may stand in a request's way. A throw is reported, and is one more flaw. */
export function parseLeniently(exchange: Exchange, labels: Labeller | undefined): Promise<ParsedRequest | Flaw> {
  return parse(exchange, labels).catch((error) => {
    // Only our own advice is sure not to quote the request.
    const message = messageOf(error).startsWith('unavez ') ? messageOf(error) : kindOf(error).name
    exchange.parts.engine.events.fault('observe', message)
    return { refusal: REFUSALS.unavailable, finding: 'unrecorded' }
  })
}

const NO_TENANT: Flaw = { refusal: REFUSALS.noTenant, finding: 'noTenant' }

function noKey({ profile, keyField }: RoutePolicy): Flaw {
  const refusal = keyField === undefined ? REFUSALS.keyRequired(profile) : REFUSALS.keyFieldRequired(keyField)
  return { refusal, finding: 'noKey' }
}

function badKey(refusal: Refusal): Flaw {
  return { refusal, finding: 'badKey' }
}

function badBody({ parts }: Exchange, why: Exclude<BodyReading, Body>, tenant?: string, key?: string): Flaw {
  const id = tenant !== undefined && key !== undefined ? { tenant, key } : undefined
  if (why === 'too-large')
    return { refusal: REFUSALS.tooLarge(parts.engine.limits.requestBytes), finding: 'tooLarge', id }
  return { refusal: why === 'busy' ? parts.memory.busy : REFUSALS.incomplete, finding: 'unrecorded', id }
}

/** The fingerprints that a request would have had under a stored record's rules. Only a mismatch needs them. */
class FormerFingerprints {
  /** The answers are kept, so that a large body can be compared in turns before the engine asks. */
  private readonly known = new Map<string, string[]>()

  constructor(
    private readonly exchange: Exchange,
    private readonly hashed: HashedRequest,
    private readonly sent: Body,
  ) {}

  *under(rules: Rules | undefined): Paced<string[]> {
    const { hashed, known } = this
    const { policy, engine } = this.exchange.parts
    const headers = headersText(rules, this.exchange.header)
    if (hasSameFields(rules, policy.ignore) && headers === hashed.headers) return []
    const name = JSON.stringify([rules?.ignore, headers])
    let fingerprints = known.get(name)
    if (fingerprints) return fingerprints
    const former = { ...hashed, body: bodyUnder(rules, this.sent, hashed.body), headers }
    fingerprints = []
    try {
      for (const ignored of ignoredUnder(rules, policy.ignore)) {
        fingerprints.push((yield* fingerprinter(former, { maxDepth: engine.limits.jsonDepth, ignored }))(hashed.url))
      }
    } catch {
      // A field that is ignored today may hold what cannot be compared, and then the stored request had no such field.
      fingerprints = []
    }
    known.set(name, fingerprints)
    return fingerprints
  }
}

/** Undefined for a malformed key. */
export function parseKey(profile: Profile, header: string): string | undefined {
  const isQuoted = profile.quotedKeys && header.startsWith('"')
  // A header that is sent twice arrives joined by ", ", so only a quoted key may have that in it.
  if (header.length > 1024 || (!isQuoted && header.includes(', '))) return undefined
  const key = isQuoted ? unquote(header) : header
  return key !== undefined && isKey(profile, key) ? key : undefined
}

function isKey({ keyPattern }: Profile, key: string): boolean {
  // Unlike `test`, `search` keeps no state if a user's pattern has the g flag.
  return key.trim() !== '' && isStorableName(key) && key.search(keyPattern) === 0
}

function unquote(header: string): string | undefined {
  try {
    return parseItem(header)[0] as string
  } catch {
    return undefined
  }
}

/** Anybody can send a path, so it must stay small in the store. */
const LONGEST = 120

const PLAIN_PATH = /^\/[\w./~-]*$/

/** What a key records of its request, such as `POST /v1/orders/42/pay`. It is visible ASCII and one space. */
export function methodAndPath(method: string, url: string): string {
  // The gateway adds a method override after a space.
  const space = method.indexOf(' ')
  const text = `${space < 0 ? method : method.slice(0, space)} ${PLAIN_PATH.test(url) ? url : pathOf(url)}`
  return text.length > LONGEST ? `${text.slice(0, LONGEST)}…` : text
}

/** Leaves out the parts of a URL that carry credentials: its user, its query, and parameters such as `;jsessionid=…`. */
function pathOf(url: string): string {
  const path = (url.split(/[?#]/, 1)[0] ?? '').replace(/^[a-z]+:\/\/[^/]*/i, '').replace(/;[^/]*/g, '')
  return path.slice(0, LONGEST).replace(/[^!-~]+/g, (others) => encodeURIComponent(others.toWellFormed())) || '/'
}
