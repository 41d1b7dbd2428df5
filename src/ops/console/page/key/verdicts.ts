/** The card that says how to settle a key, and the dialog for each verdict. A read-only token gets no buttons. */

import type { KeyPageJson, StepJson } from '../../present.js'
import { mayChange } from '../kit/api.js'
import { button, type Child, card, checkField, h } from '../kit/dom.js'
import { newIdField, responseForm, valueForm } from '../kit/forms.js'
import { HOW_TO_FIND_OBSERVED, idOf, timeOf } from '../kit/words.js'
import { ask, type Question } from './ask.js'
import { cancelButton } from './cancel.js'

export function settleCard(key: KeyPageJson): Child {
  const { objections } = key.outlook
  const executed = (text: string, className = 'primary'): Child =>
    objections.executed === null && button(text, className, () => askExecuted(key))
  const notExecuted = (text: string, className: string, askIt: typeof askNotExecuted): Child =>
    objections.forced === null && button(text, className, () => askIt(key))
  const eitherWay = [executed('It was executed…'), notExecuted('It was not executed…', '', askNotExecuted)]
  const step = stepInDoubtOf(key)

  if (step && objections.forced === 'had-effect') {
    const advice = 'This step had its effect, but its value was not stored. Give one that the code can go on with.'
    return offer(`Supply the value of “${step.name}”`, [advice, idOf(step.id)], [executed('Supply the value…')])
  }
  if (step?.kind === 'signal') {
    const advice =
      'The store may have lost this signal. Ask the provider whether it sent one: “executed” gives its value.'
    return offer(`Settle the wait “${step.name}”`, [advice], eitherWay)
  }
  if (step) {
    const advice = 'Ask the provider about this step’s id, not the operation’s, then record what it says.'
    return offer(`Settle the step “${step.name}”`, [advice, idOf(step.id), graceOf(key)], eitherWay)
  }
  if (key.verdictOn === 'result') {
    const advice = 'The work was executed, but its result was not stored. Give one that retries can get.'
    return offer('Supply the result', [advice], [executed('Supply the result…')])
  }
  if (key.verdictOn !== 'key') return undefined
  if (key.cause === 'keeps-failing') {
    const byHand = `If you have finished its work some other way, ${objections.executed ? 'cancel it with no undo' : 'complete it'}.`
    const buttons = [notExecuted('Try again…', 'primary', askTryAgain), executed('Complete it…', '')]
    return offer('Resume this operation', [`Mend what makes it fail, then let it try again. ${byHand}`], buttons)
  }
  if (key.cause === 'not-cancellable') {
    const advice = 'Reverse its steps by hand, and then cancel it with no undo. If they are to stand, complete it.'
    return offer('Close this operation', [advice], [cancelButton(key, 'primary'), executed('Complete it…', '')])
  }
  return offer('Settle this key', [...whatToAsk(key), graceOf(key)], eitherWay)
}

function offer(title: string, advice: Child[], buttons: Child[]): HTMLElement {
  const actions = mayChange()
    ? h('div', { className: 'row', id: 'verdicts' }, ...buttons)
    : h('small', {}, 'Your token is read-only, so somebody else must record it.')
  return card(title, h('p', { className: 'prose' }, ...advice), actions)
}

function whatToAsk({ observed, steps, operationId }: KeyPageJson): Child[] {
  if (observed) {
    return [`It ran in observe mode, so the provider may never have got its operation id. ${HOW_TO_FIND_OBSERVED}`]
  }
  if (steps.length > 0) return ['Ask the provider about each step’s id, then record what it says.']
  return ['Ask the provider about the operation id, then record what it says.', idOf(operationId)]
}

function graceOf({ outlook, graceEndsAt }: KeyPageJson): Child {
  if (outlook.objections.notExecuted !== 'too-early' || !graceEndsAt) return undefined
  return h('small', {}, askAgainAfter(graceEndsAt))
}

function askAgainAfter(graceEndsAt: string): string {
  return `The request may still be under way until ${timeOf(graceEndsAt)}. If the provider has no trace of it, ask again after that time.`
}

function askExecuted(key: KeyPageJson): void {
  const isStep = key.verdictOn === 'step'
  ask(key, {
    title: `Settle ${subjectOf(key)}as executed`,
    consequence: `${afterExecuted(key)} This cannot be undone.`,
    form: isStep || key.kind === 'once' ? valueForm(isStep ? 'step' : 'work') : responseForm(),
    confirm: 'Settle as executed',
    isDangerous: false,
    ...verdictOn(key, 'executed'),
  })
}

function afterExecuted(key: KeyPageJson): string {
  if (key.verdictOn === 'step') {
    const next = isCalledOff(key) ? 'The key has a cancel, so this step is then undone too.' : howItGoesOn(key)
    return `The step is finished with the value below, and will not run again. ${next}`
  }
  const leftOut = isResumed(key) ? ' Steps that have not run never will.' : ''
  return `The key is completed. Every retry will get the answer below, and the work will not run again.${leftOut}`
}

function askNotExecuted(key: KeyPageJson): void {
  const [force, newId] = [h('input', { type: 'checkbox' }), h('input', { type: 'checkbox' })]
  const forcing = checkField(force, 'Force it. I am sure that this attempt did not pay and never can.')
  const renewing = newIdField(newId)
  forcing.hidden = true
  renewing.hidden = key.outlook.objections.newId !== null || isCalledOff(key) || stepInDoubtOf(key)?.kind === 'signal'
  ask(key, {
    title: `Settle ${subjectOf(key)}as not executed`,
    consequence: () =>
      `${afterNotExecuted(key, newId.checked)} If the first attempt did move money, it may be paid twice.`,
    confirm: key.verdictOn === 'step' ? 'Free the step' : isResumed(key) ? 'Let it resume' : 'Free the key',
    form: { fields: [renewing, forcing], read: () => ({ force: force.checked, newId: newId.checked }) },
    isDangerous: true,
    ...verdictOn(key, 'not-executed'),
    // Forcing is offered only once the server has refused, and only for a reason that the page had shown.
    explain({ code, message, key: latest = key }) {
      if (code !== 'too-early' && !(code === 'contradicted' && key.outlook.objections.notExecuted === code)) return
      forcing.hidden = false
      force.focus()
      if (code !== 'too-early' || !latest.graceEndsAt) return message
      const forced = 'Force it only if the provider can no longer act on it. Otherwise it may be paid twice.'
      return `Too early. ${askAgainAfter(latest.graceEndsAt)} ${forced}`
    },
  })
}

function afterNotExecuted(key: KeyPageJson, hasNewId: boolean): string {
  const which = hasNewId ? 'a new' : 'the same'
  if (isCalledOff(key)) return 'The key has a cancel, so nothing runs again but the undos of its finished steps.'
  if (stepInDoubtOf(key)?.kind === 'signal') return `It waits for its signal again. ${howItGoesOn(key)}`
  if (key.verdictOn === 'step') return `The step will run again, with ${which} id. ${howItGoesOn(key)}`
  if (isResumed(key)) return `Finished steps will not run again. ${howItGoesOn(key)}`
  return `The key is freed. The next retry will run the work again, with ${which} operation id.`
}

function askTryAgain(key: KeyPageJson): void {
  ask(key, {
    title: 'Try again',
    consequence: `Finished steps will not run again. ${howItGoesOn(key)} Its history will say “not executed”.`,
    confirm: 'Try again',
    isDangerous: false,
    ...verdictOn(key, 'not-executed'),
    done: 'will be tried again.',
  })
}

function verdictOn(key: KeyPageJson, outcome: string): Pick<Question, 'path' | 'request' | 'done'> {
  const { attemptId, stepInDoubt: step } = key
  const done = `${step === null ? 'is' : `has its step “${step}”`} settled as ${outcome.replace('-', ' ')}.`
  return { path: 'resolve', request: { attemptId, step, outcome }, done }
}

function stepInDoubtOf({ steps, stepInDoubt }: KeyPageJson): StepJson | undefined {
  return steps.find(({ name }) => name === stepInDoubt)
}

/** Whether the doubt is about work that a cancel has overtaken, and not about one of its undos. */
function isCalledOff(key: KeyPageJson): boolean {
  return key.cancel !== null && stepInDoubtOf(key)?.kind !== 'undo'
}

function isResumed({ steps, resumedBy }: KeyPageJson): boolean {
  return resumedBy === 'background' || (resumedBy !== null && steps.length > 0)
}

function subjectOf({ stepInDoubt }: KeyPageJson): string {
  return stepInDoubt === null ? '' : `the step “${stepInDoubt}” `
}

function howItGoesOn({ resumedBy }: KeyPageJson): string {
  return resumedBy === 'background'
    ? 'The key is paused, and its operation goes on in the background.'
    : 'The key is paused, and goes on when its caller retries.'
}
