/** Judges what one key's callers saw against the effects that really happened. It imports nothing, on purpose. */

/** With these the manual says that the default profile frees a key, when they are the work's own word. */
const RELEASING = [401, 403, 405, 413, 415, 425, 429]

const isPaid = (answer) => answer.status === 201 && answer.headers['x-made-by'] === 'handler'
const isWithheld = (answer) => answer.status === 409 && answer.body.includes('its response is not stored')

/**
 * `promises` says what the system can know: `seesWhoAnswers` is false for the gateway, and `marksOtherAnswers` is
 * false where another's answer never passes through the guard. `isGateOutside` is true where a route's middleware comes
 * before the guard. `losesLate` names the timers after which the handler's answer misses middleware. Returns the faults, in words.
 */
export function audit({ who, status, when }, { effects, first, meanwhile, retries }, promises) {
  const faults = []
  const require = (holds, fault) => holds || faults.push(fault)
  const answers = [first, meanwhile, ...retries].filter(Boolean)

  require(effects.length <= 1, `paid ${effects.length} times`)
  require(effects.every((body) => body === 'amount=5000'), `paid ${effects}`)
  require(effects.length > 0 || !answers.some(isPaid), 'a caller was told of a payment that was not made')
  require(meanwhile === undefined || meanwhile.status === 409, 'a retry was not refused while the handler ran')

  if (who === 'gate' && promises.isGateOutside) {
    require(!first || first.status === status, "the caller did not get the middleware's answer")
    require(retries.every(isPaid), 'the request never came to the guard, and yet the retry did not pay')
    return faults
  }

  const saidNothingRan = (who === 'gate' || (who === 'handler' && when === 'before')) && RELEASING.includes(status)
  if (saidNothingRan || who === 'nobody')
    require(retries.every(isPaid), 'nothing had run, and yet the retry did not pay')

  if (who === 'handler' || who === 'gate') {
    require(!first || first.status === status, "the caller did not get the work's own answer")
    const isFinal = status < 500 && !RELEASING.includes(status)
    if (isFinal) {
      require(!first?.headers['idempotency-status'], "the work's own answer was marked as unknown")
      require(retries.every(
        (retry) => retry.status === status && retry.headers['idempotent-replayed'],
      ), "the work's own answer was not replayed")
    }
  }

  if (!promises.seesWhoAnswers) return faults
  if (who === 'outer' || who === 'inner') {
    require(!first || first.status === status, "the caller did not get the middleware's answer")
    require(!first?.headers['x-made-by'], "the middleware's answer has the handler's header")
    if (promises.marksOtherAnswers)
      require(!first || first.headers['idempotency-status'] === 'unknown', "the middleware's answer was not marked")
    if (promises.losesLate?.includes(who))
      require(retries.every(
        isWithheld,
      ), 'a late answer that missed middleware did not complete the key with no response')
    else require(retries.every(isPaid), "the handler's late answer was not replayed")
    require(retries.every(
      ({ headers }) => !headers['x-busy'] && !headers['idempotency-status'],
    ), "the replay has the middleware's headers")
  }
  if (who === 'error-handler' || (who.startsWith('hook') && status >= 400)) {
    require(retries.every(
      (retry) => retry.headers['idempotency-status'] === 'unknown' || isPaid(retry),
    ), "an answer that was not the handler's decided the key")
  }
  return faults
}
