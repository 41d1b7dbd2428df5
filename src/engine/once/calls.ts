import { canonicalValue, fingerprintOf } from '../../fingerprint/canonical.js'
import { hasSameFields, type Ignored } from '../../fingerprint/ignored.js'
import { type KeyRecord, mayBeLookedUp } from '../../model/record.js'
import { ignoredUnder } from '../../upgrade/fingerprints.js'
import type { Decision } from '../claiming/decider.js'
import type { AliasesUnder, WorkRequest } from '../claiming/request.js'
import { otherServiceAdvice } from '../claiming/service.js'
import { aliasesOf, givenTenant, namingOf, storedTenant } from '../claiming/tenant-names.js'
import type { Engine } from '../engine.js'
import { infoOf, type KeyInfo } from '../key-info.js'
import { type LabelsInput, toLabels } from '../options.js'
import type { Attempt } from '../running/attempt.js'
import { isStorableName, UnreadableRecordError } from '../storage/store.js'
import type { TransactionOperation } from '../work/operation.js'
import type { ResolvedPolicy } from '../work/policy.js'
import { StepError, unstorable } from '../work/steps.js'
import { decodeValue, encodeValue, type Stored } from '../work/values.js'
import { Work } from '../work/work.js'
import { OnceError, refusalFor } from './errors.js'

export type Lookup = (key: KeyInfo) => Promise<{ readonly value: unknown } | undefined>
export type OnceWork<Given, Value> = (operation: Given) => Value | Promise<Value>

interface Call {
  readonly tenant: unknown
  readonly key: unknown
  readonly input: unknown
  /** The defined operation that is called, if it is one. */
  readonly definition?: string
  readonly labels: LabelsInput | undefined
  readonly wait: boolean
  readonly policy: ResolvedPolicy
}

const NO_HEADERS = (): undefined => undefined

/** The flow of a call outside HTTP, for `once` and for defined operations. */
export class Calls<Client> {
  private readonly naming: string

  constructor(
    private readonly engine: Engine<Client>,
    private readonly lookup: Lookup | undefined,
  ) {
    this.naming = namingOf(engine.service.namespace, [])
  }

  /** Throws if the call cannot be keyed or compared. */
  requestFor({ tenant: given, key, input, definition, labels, wait, policy }: Call): WorkRequest {
    const { naming, engine } = this
    const tenant = typeof given === 'string' && given ? storedTenant(given, naming, NO_HEADERS) : undefined
    if (tenant === undefined) throw new TypeError('once needs a tenant: a string of 1 to 255 characters')
    if (typeof key !== 'string' || !isStorableName(key)) {
      throw new TypeError('once needs a key: a string of 1 to 255 characters')
    }
    const kind = definition === undefined ? 'once' : `once ${definition}`
    const fingerprint = (ignored: Ignored): string =>
      fingerprintOf(`${kind}\n${canonicalValue(input, engine.limits.jsonDepth, ignored)}`)
    return {
      tenant,
      key,
      fingerprint: fingerprint(policy.ignored),
      rules: { naming, ignore: policy.ignore },
      fingerprintsUnder(rules) {
        try {
          return hasSameFields(rules, policy.ignore) ? [] : ignoredUnder(rules, policy.ignore).map(fingerprint)
        } catch {
          // Under the stored rules this input cannot be hashed. The stored input could be, so the two differ.
          return []
        }
      },
      aliasesUnder: (namings) => aliasesOf([`${given}`], naming, ['', ...namings], NO_HEADERS),
      labels: toLabels(labels),
      route: definition ?? engine.service.name,
      wait,
      terms: policy.terms,
    }
  }

  /** Where else a stored key may be, for a run in the background, which has no call to say so. */
  aliasesOf({ tenant, rules }: KeyRecord): AliasesUnder {
    const naming = rules?.naming ?? ''
    return (namings) => aliasesOf([givenTenant(tenant, naming)], naming, ['', ...namings], NO_HEADERS)
  }

  /** Runs the work under its attempt, and gives its value as every later call will get it. */
  async run<Value>(
    attempt: Attempt<Client>,
    policy: ResolvedPolicy,
    perform: OnceWork<TransactionOperation<Client>, Value>,
  ): Promise<Stored<Value>> {
    const work = new Work(attempt, this.engine.events, policy.classifyError)
    const { key } = attempt.claimed
    let result: { readonly value: Value } | { readonly error: unknown }
    try {
      result = { value: await perform(work.operation) }
    } catch (error) {
      result = { error }
    }
    const payload = 'value' in result ? this.payloadOf(result.value, attempt.claimed) : undefined
    const conclusion = await attempt.finish(
      'value' in result
        ? (work.declaredEnding(payload) ?? { outcome: 'executed', payload })
        : work.endingOfFailure('throw', result.error),
    )

    // The work's own error says more than ours would, and a queue retries on either.
    if ('error' in result && !(result.error instanceof StepError)) throw result.error
    if ('value' in result && !conclusion.withheld && !(attempt.steps && conclusion.held)) {
      return payload ? decodeValue(payload) : (result.value as Stored<Value>)
    }
    const { halt } = attempt.steps ?? {}
    throw new OnceError(refusalFor(conclusion), key, {
      message: halt?.message,
      paused: conclusion.held === 'paused',
      maySettle: conclusion.withheld !== 'unsettled' && work.maySettle,
      cause: 'error' in result ? result.error : undefined,
    })
  }

  /** The value of a key whose work this call may not run, or else its refusal. */
  async answer<Value>(request: WorkRequest, decision: Exclude<Decision, { kind: 'run' }>): Promise<Stored<Value>> {
    const { tenant, key, route } = request
    const found = await this.valueOrRefusal(request, decision)
    const answer = found instanceof OnceError ? found.code : 'replayed'
    this.engine.events.emit({ type: 'answered', route, answer, id: { tenant, key } })
    if (found instanceof OnceError) throw found
    return decodeValue(found)
  }

  private async valueOrRefusal(
    { key, defined }: WorkRequest,
    { kind, record }: Exclude<Decision, { kind: 'run' }>,
  ): Promise<Uint8Array | OnceError> {
    const { engine, lookup } = this
    // Two consumers of one event seldom pass the same input, and "reused" would send their developer the wrong way.
    if (record && !engine.service.owns(record)) {
      const message = otherServiceAdvice(record, engine.service.name)
      engine.events.fault('service', message, record)
      return new OnceError('other-service', key, { message })
    }
    if (kind === 'completed' && record.payload) {
      try {
        return (await engine.payloads.locate(record, record.payload).load()) ?? new OnceError(kind, key)
      } catch (error) {
        // The work is done, so this must not read as a store's refusal to start it.
        return new OnceError(error instanceof UnreadableRecordError ? 'unreadable' : 'running', key, { cause: error })
      }
    }
    if (kind === 'too-many-waiters') {
      const message = `The key is running, and this tenant has its share of limits.waiters, ${engine.limits.waiters}`
      return new OnceError('running', key, { message })
    }
    if (kind === 'unknown') {
      const isWhole = record.attempt !== undefined && mayBeLookedUp(record.attempt.terms)
      const ask = async (): Promise<Uint8Array | undefined> => {
        const found = await lookup?.(infoOf(record))
        return found && encodeValue(found.value)
      }
      const maySettle = isWhole && engine.hasReconciler
      return (isWhole && lookup && (await engine.lookUp(record, ask))) || new OnceError(kind, key, { maySettle })
    }
    if (kind === 'paused') {
      engine.events.fault('steps', 'This key has finished steps, and its call is no longer resumable', record)
      return new OnceError('steps-changed', key, { paused: true })
    }
    // The input may have been stored all the same, and then the operation runs in the background.
    const message =
      kind === 'unavailable' && defined ? 'The store is unavailable: try again with the same key' : undefined
    return new OnceError(kind === 'other-credential' ? 'unknown' : kind, key, { message })
  }

  /** Undefined for a value that cannot be stored. Its effect stands, so the key completes without it. */
  private payloadOf(value: unknown, record: KeyRecord): Uint8Array | undefined {
    const { events, limits } = this.engine
    let problem = `It is larger than limits.responseBytes, ${limits.responseBytes}`
    try {
      const payload = encodeValue(value)
      if (payload.length - 1 <= limits.responseBytes) return payload
    } catch (error) {
      problem = unstorable(error)
    }
    events.fault(
      'value',
      `The work's value is not stored, so later calls get an error with done: true. ${problem}.`,
      record,
    )
    return undefined
  }
}
