import { parseItem } from 'structured-headers'
import type { WorkRequest } from '../../engine/claiming/request.js'
import { accountOf, aliasesOf, type HeaderOf, storedTenant } from '../../engine/claiming/tenant-names.js'
import type { Finding } from '../../engine/events.js'
import { type LabelsInput, toLabels } from '../../engine/labels.js'
import { type Hold, SMALL_BYTES } from '../../engine/semaphore.js'
import type { Settings } from '../../engine/settings.js'
import { isStorableName, type KeyId } from '../../engine/storage/store.js'
import { NestingError } from '../../fingerprint/canonical.js'
import { fieldIn } from '../../fingerprint/fields.js'
import type { Paced } from '../../fingerprint/paced.js'
import { type Body, fingerprinter, headersText } from '../../fingerprint/request.js'
import { REFUSALS, type Refusal } from '../answer/refusals.js'
import { FormerPrints } from '../former-prints.js'
import type { Memory } from '../memory/memory.js'
import type { Mode, RoutePolicy } from '../policy.js'
import type { Profile } from '../profiles.js'
import { type Caller, type GuardedRequest, namesOf } from '../request.js'
import { receive } from './body.js'

/** Runs work on the body, in turns with other requests if it is long. */
export type Pace = <Result>(work: Paced<Result>) => Result | Promise<Result>

export type Labeller = (body: Body, pace: Pace) => LabelsInput | undefined | Promise<LabelsInput | undefined>

/** A request that has come to a route. */
export interface Arrival {
  readonly request: GuardedRequest
  readonly caller: Caller
  /** The tenant's own name. */
  readonly name: string | undefined
  readonly route: string
  readonly mode: Mode
  /** The room that its body takes. */
  readonly hold: Hold
}

/** A request whose key can be claimed. */
export interface Examined {
  readonly work: WorkRequest
  /** The size of its body. */
  readonly size: number
  /** The fingerprint that the request would have at another URL. */
  fingerprintAt(url: string): string
}

/** Why a request's key cannot be claimed. */
export interface Flaw {
  readonly refusal: Refusal
  readonly finding: Finding
  readonly id?: KeyId | undefined
}

/** Finds a request's tenant, key and fingerprint. What a flaw leads to depends on the mode, and is the route's to say. */
export class Examiner {
  private readonly keyHeader: string

  constructor(
    private readonly policy: RoutePolicy,
    private readonly memory: Memory,
    private readonly limits: Settings['limits'],
  ) {
    this.keyHeader = policy.profile.header.toLowerCase()
  }

  async examine({ request, caller, name, route, mode, hold }: Arrival, labels?: Labeller): Promise<Examined | Flaw> {
    const { policy, memory } = this
    const { profile, keyField, rules } = policy
    const { requestBytes, jsonDepth } = this.limits
    const header: HeaderOf = (name) => request.header(name)

    const tenant = name === undefined ? undefined : storedTenant(name, policy.naming, header)
    const spelledKey = header(this.keyHeader)
    // Outside `enforce`, a request with no key needs no tenant.
    if (tenant === undefined && (mode === 'enforce' || spelledKey !== undefined)) return NO_TENANT
    if (spelledKey === undefined && keyField === undefined) return this.noKey()
    let key = spelledKey === undefined ? undefined : parseKey(profile, spelledKey)
    if (spelledKey !== undefined && key === undefined) return badKey(REFUSALS.keyInvalid(profile))

    const id = tenant !== undefined && key !== undefined ? { tenant, key } : undefined
    const mustWait = memory.budget.isOverdrawnBy(hold.holder) && !(await hold.ask(1))
    const receiving = mustWait ? 'busy' : receive(request, requestBytes, hold, mode === 'observe')
    const received = receiving instanceof Promise ? await receiving : receiving
    if (received === 'busy') return { refusal: memory.busy, finding: 'unrecorded', id }
    if (received === 'incomplete') return { refusal: REFUSALS.incomplete, finding: 'unrecorded', id }
    if (received === 'too-large') return { refusal: REFUSALS.tooLarge(requestBytes), finding: 'tooLarge', id }

    const { body, size } = received
    const pace: Pace = (work) => memory.pace(hold.holder, size, work)
    const contentType = header('content-type')
    if (keyField !== undefined) {
      const field = await pace(fieldIn(body, contentType, keyField))
      if (field === null || (field !== undefined && !isKey(profile, field))) {
        return badKey(REFUSALS.keyFieldInvalid(profile, keyField))
      }
      // Either of two keys could be the one that an earlier try was stored under.
      if (field !== undefined && key !== undefined && field !== key) return badKey(REFUSALS.twoKeys(profile, keyField))
      key ??= field
    }
    if (key === undefined) return this.noKey()
    if (name === undefined || tenant === undefined) return NO_TENANT

    const hashed = { method: request.method, url: request.url, contentType, body, headers: headersText(rules, header) }
    let fingerprintAt: (url: string) => string
    try {
      const compared = pace(fingerprinter(hashed, { maxDepth: jsonDepth, ignored: policy.ignored }))
      fingerprintAt = compared instanceof Promise ? await compared : compared
    } catch (error) {
      if (!(error instanceof NestingError)) throw error
      return { refusal: REFUSALS.tooDeep(jsonDepth), finding: 'tooLarge', id: { tenant, key } }
    }
    const former = new FormerPrints(hashed, received, rules, header, jsonDepth)
    const tenants = namesOf(name, caller)
    const work: WorkRequest = {
      tenant,
      key,
      fingerprint: fingerprintAt(request.url),
      rules,
      fingerprintsUnder: (others) => former.under(others),
      prepareFor: size < SMALL_BYTES ? undefined : async (others) => void (await pace(former.find(others))),
      aliasesUnder: (namings) => aliasesOf(tenants, policy.naming, [...policy.nearNamings, ...namings], header),
      rotation: caller.identity && {
        isLasting: caller.identity === 'lasting',
        accountUnder: (naming) => accountOf(naming, header),
      },
      route,
      methodAndPath: methodAndPath(request.method, request.url),
      mayClaim: request.insteadOfClaim === undefined,
      waitedMs: 0,
      labels: toLabels(labels && (await labels(body, pace))),
      wait: profile.waits,
      terms: policy.terms,
    }
    return { work, size, fingerprintAt }
  }

  private noKey(): Flaw {
    const { profile, keyField } = this.policy
    const refusal = keyField === undefined ? REFUSALS.keyRequired(profile) : REFUSALS.keyFieldRequired(keyField)
    return { refusal, finding: 'noKey' }
  }
}

const NO_TENANT: Flaw = { refusal: REFUSALS.noTenant, finding: 'noTenant' }

function badKey(refusal: Refusal): Flaw {
  return { refusal, finding: 'badKey' }
}

/** Undefined for a malformed key. */
export function parseKey(profile: Profile, header: string): string | undefined {
  const isQuoted = profile.quotedKeys && header.startsWith('"')
  // A header that is sent twice arrives joined by ", ", so only a quoted key may have that in it.
  if (header.length > 1024 || (!isQuoted && header.includes(', '))) return undefined
  const key = isQuoted ? unquote(header) : header
  return key !== undefined && isKey(profile, key) ? key : undefined
}

export function isKey({ keyPattern }: Profile, key: string): boolean {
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
