import { errorBox, field, h } from './kit/dom.js'

export function signInForm(problem: string, onToken: (token: string) => void): HTMLElement {
  const token = h('input', { type: 'password', required: true, autocomplete: 'current-password' })
  const form = h(
    'form',
    { className: 'card stack narrow' },
    h('h1', {}, 'Sign in'),
    field('Admin token', token, 'Your own, or UNAVEZ_ADMIN_TOKEN, or the one that the server named when it started.'),
    errorBox(problem),
    h('button', { className: 'primary' }, 'Open the console'),
  )
  form.onsubmit = (event) => {
    event.preventDefault()
    onToken(token.value)
  }
  return form
}
