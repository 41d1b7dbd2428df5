import { afterAll } from 'vitest'
import { cleanUp } from '../../harness/processes.js'

afterAll(cleanUp)
