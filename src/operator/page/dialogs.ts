import type { KeyJson } from '../present.js'
import { post } from './api.js'
import { announce, errorBox, field, h } from './dom.js'
import { chipsOf } from './words.js'

interface Question {
  readonly title: string
  /** What will follow, in plain words. */
  readonly consequence: string
  readonly fields: readonly Node[]
  readonly confirm: string
  readonly dangerous: boolean
  readonly done: string
  send(signed: object): Promise<unknown>
}

export function askErase(key: KeyJson, refresh: () => void): void {
  const taken = key.state === 'completed' ? ', so a retry still runs nothing' : ''
  const needed =
    key.resumedBy === 'background' ? 'input and its steps’ values' : key.steps.length > 0 && 'steps’ values'
  const kept = needed ? ` Its ${needed} stay until it completes, because it needs them to resume.` : ''
  ask(key, refresh, {
    title: 'Erase the response and labels',
    consequence: `They are removed for good. The key stays ${key.state}${taken}.${kept}`,
    fields: [],
    confirm: 'Erase',
    dangerous: true,
    done: 'Erased.',
    send: (signed) => post('erase', signed),
  })
}

export function ask(key: KeyJson, refresh: () => void, question: Question): void {
  const reason = h('textarea', { rows: 2, required: true, maxLength: 1000 })
  const by = h('input', {
    required: true,
    maxLength: 200,
    value: localStorage.getItem('unavez-by') ?? '',
    autocomplete: 'name',
  })
  const problem = errorBox()
  const confirm = h('button', { className: question.dangerous ? 'danger' : 'primary' }, question.confirm)
  const cancel = h('button', { type: 'button' }, 'Cancel')
  const form = h(
    'form',
    { className: 'stack' },
    h('h2', {}, question.title),
    chipsOf(key.labels),
    h('p', { className: question.dangerous ? 'callout' : 'callout plain' }, question.consequence),
    field('Reason', reason, 'What you checked, and where. It stays in the key’s history.'),
    field('Your name', by),
    ...question.fields,
    problem,
    h('div', { className: 'row' }, cancel, confirm),
  )
  const dialog = h('dialog', { ariaLabel: question.title }, form)
  cancel.onclick = () => dialog.close()
  dialog.onclose = () => {
    dialog.remove()
    // Somebody else may have settled the key.
    if (problem.textContent) refresh()
  }
  form.onsubmit = async (event) => {
    event.preventDefault()
    confirm.disabled = true
    problem.textContent = ''
    localStorage.setItem('unavez-by', by.value)
    try {
      await question.send({ tenant: key.tenant, key: key.key, by: by.value, reason: reason.value })
      dialog.close()
      announce(question.done)
      refresh()
    } catch (error) {
      problem.textContent = (error as Error).message
      confirm.disabled = false
      confirm.focus()
    }
  }
  document.body.append(dialog)
  dialog.showModal()
}
